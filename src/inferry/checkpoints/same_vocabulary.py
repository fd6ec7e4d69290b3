"""Whether two models spell their tokens alike, so that one can draft for the other."""

import msgspec

from inferry.checkpoints.folder import TOKENIZER, Checkpoint, no_tokenizer
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.core.errors import CheckpointError, InvalidRequestError

UNUSED = 5  # GGUF's type for a token that only pads the vocabulary.
# The models of one family differ in their added and reserved tokens: by hundreds, in Llama 3.
MOST_DIFFERENCES = 1000
MOST_DIFFERENT_SHARE = 0.1


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # Unigram lists its tokens with their scores.


class _TokenizerFile(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def require_same_vocabulary(main: Checkpoint, draft: Checkpoint) -> None:
    """It reads no weights."""
    ours = _spellings(main)
    theirs = _spellings(draft)
    tokens = ours.keys() | theirs.keys()
    different = [token for token in tokens if ours.get(token) != theirs.get(token)]
    if len(different) <= min(MOST_DIFFERENCES, MOST_DIFFERENT_SHARE * len(tokens)):
        return
    raise InvalidRequestError(
        f"{draft.source} cannot draft for {main.source}, because their vocabularies differ in "
        f"{len(different)} of {len(tokens)} tokens; choose a smaller model of the same family",
        param="draft",
    )


def _spellings(checkpoint: Checkpoint) -> dict[int, str]:
    if isinstance(checkpoint, GgufCheckpoint):
        vocabulary = checkpoint.read_vocabulary(without=("merges", "scores"))
        entries = enumerate(zip(vocabulary.tokens, vocabulary.token_type, strict=True))
        return {token: spelling for token, (spelling, kind) in entries if kind != UNUSED}
    if not checkpoint.has(TOKENIZER):
        raise no_tokenizer(checkpoint.source)
    try:
        file = msgspec.json.decode(checkpoint.read_text(TOKENIZER), type=_TokenizerFile)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise CheckpointError(f"{checkpoint.path_of(TOKENIZER)} is damaged: {error}") from None
    if isinstance(file.model.vocab, dict):
        spellings = {token: spelling for spelling, token in file.model.vocab.items()}
    else:
        spellings = {token: spelling for token, (spelling, _) in enumerate(file.model.vocab)}
    return spellings | {added.id: added.content for added in file.added_tokens}
