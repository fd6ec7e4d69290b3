"""BERT's tokenizer, for the checkpoints that have only its vocabulary."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from inferry.checkpoints.folder import WORD_PIECES, Checkpoint
from inferry.core.errors import CheckpointError

DEFAULT_ROLES = {
    "unk_token": "[UNK]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}
SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def build(checkpoint: Checkpoint, roles: dict[str, str]) -> tokenizers.Tokenizer:
    roles = DEFAULT_ROLES | roles
    # Only a line feed ends a line: some pieces are other kinds of line end.
    pieces = checkpoint.read_text(WORD_PIECES).rstrip("\n").split("\n")
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    unk = roles["unk_token"]
    cls = roles["cls_token"]
    sep = roles["sep_token"]
    missing = {unk, cls, sep} - vocabulary.keys()
    if missing:
        raise CheckpointError(f"{checkpoint.folder / WORD_PIECES} lacks the token {min(missing)}")
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unk))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(
        (sep, vocabulary[sep]), (cls, vocabulary[cls])
    )
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([piece for piece in roles.values() if piece in vocabulary])
    added = checkpoint.read_optional("added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    return tokenizer


def apply_settings(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, transformers follows the first."""
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key, field in SETTINGS.items():
            if isinstance(config.get(key), bool):
                setattr(normalizer, field, config[key])
