"""The tokens that were added to a vocabulary, which tell what a model was trained to write."""

import msgspec

from inferry.checkpoints.folder import TOKENIZER, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import CheckpointError

DOCTAGS_OPENING = "<doctag>"


class _AddedToken(msgspec.Struct):
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def added_spellings(checkpoint: Checkpoint) -> set[str]:
    """Those of a checkpoint that has a tokenizer.json."""
    config = checkpoint.read_optional("tokenizer_config.json")
    try:
        added = msgspec.json.decode(checkpoint.read_text(TOKENIZER), type=_TokenizerFile)
        declared = msgspec.convert(config.get("added_tokens_decoder") or {}, dict[str, _AddedToken])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise CheckpointError(f"the tokenizer of {checkpoint.source} is damaged: {error}") from None
    return {token.content for token in [*added.added_tokens, *declared.values()]}


def writes_doctags(checkpoint: Checkpoint) -> bool:
    """Whether the model was made to read documents. It reads the vocabulary, so keep the answer."""
    if not checkpoint.has(TOKENIZER):
        return False
    if isinstance(checkpoint, GgufCheckpoint):
        return DOCTAGS_OPENING in checkpoint.read_vocabulary(without=("merges", "scores")).tokens
    return DOCTAGS_OPENING in added_spellings(checkpoint)
