"""A tokenizer.json, rebuilt from a GGUF file's vocabulary, that gives llama.cpp's tokens."""

import base64
import contextlib
import logging
import re
from collections.abc import Callable
from typing import Any

from inferry.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from inferry.checkpoints.gguf.vocabulary import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, Vocabulary
from inferry.checkpoints.tokenizer import BYTE_ALPHABET
from inferry.core.errors import UnsupportedModelError

Json = dict[str, Any]
Ids = dict[str, int]  # Each token by its spelling, in the order of the tokens.
SPACE = "▁"  # As SentencePiece spells it.
LONGEST_PIECE = 255  # No merge makes a longer one.
ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# Phi-3's markers take the spaces that follow them, except these. Only its name shows the family.
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")
# Surya's files pose as BPE, which llama.cpp loads only with a merge. They have a token a character.
DUMMY_MERGES = ["a a"]

log = logging.getLogger("inferry")


def tokenizer_json(vocabulary: Vocabulary, source: str, own_name: str = "") -> Json:
    """`source` names the model in an error, and `own_name` is what it calls itself."""
    if vocabulary.model not in KINDS:
        raise UnsupportedModelError(
            f"{source} has the tokenizer {vocabulary.model[:50]!r}, which is not supported"
        )
    build = KINDS[vocabulary.model]
    tokens = vocabulary.tokens
    if vocabulary.model == "gpt2" and vocabulary.merges == DUMMY_MERGES:
        build = _characters
        tokens = list(map(_as_plain_text, tokens, vocabulary.token_type))
    if build is _bpe and not vocabulary.pre:
        log.warning(
            "%s names no pre-tokenizer, so its text may not be cut as it was in training; "
            "a newer conversion of the model would name one",
            source,
        )
    elif build is _bpe and vocabulary.pre not in PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"{source} has the pre-tokenizer {vocabulary.pre[:50]!r}, which is not supported"
        )

    ids: Ids = {}
    for token, piece in enumerate(tokens):
        if piece in ids:  # Its id is kept, under a spelling that no merge makes.
            piece = f"<repeated {token}>"
        ids[piece] = token
    added = _added_tokens(vocabulary, ids)
    if PHI3_NAME.search(own_name):
        for entry in added:
            entry["rstrip"] = entry["content"] not in PHI3_KEEPS_SPACES
    common = {"version": "1.0", "added_tokens": added, "post_processor": _framing(vocabulary)}
    return common | build(vocabulary, ids)


def _added_tokens(vocabulary: Vocabulary, ids: Ids) -> list[Json]:
    """The tokens that are found in a text by their spelling, and not made by merges."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = []
    for (piece, token), kind in zip(ids.items(), vocabulary.token_type, strict=False):
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) and piece:
            added.append({"id": token, "content": piece, "special": kind != USER_DEFINED} | flags)
    return added


def _framing(vocabulary: Vocabulary) -> Json:
    """The step that puts BOS and EOS tokens around a text, or around a pair of texts."""
    special_tokens: Json = {}

    def template_items(token: int | None, type_id: int = 0) -> list[Json]:
        piece = vocabulary.spelling(token)
        if not piece:
            return []
        special_tokens[piece] = {"id": piece, "ids": [token], "tokens": [piece]}
        return [{"SpecialToken": {"id": piece, "type_id": type_id}}]

    bos = template_items(vocabulary.first_token)
    eos = template_items(vocabulary.last_token)
    first_text = {"Sequence": {"id": "A", "type_id": 0}}
    second_text = {"Sequence": {"id": "B", "type_id": 1}}
    is_roberta = vocabulary.model == "t5" or vocabulary.pre == "roberta-bpe"
    between = eos * 2 if is_roberta else eos
    return {
        "type": "TemplateProcessing",
        "single": [*bos, first_text, *eos],
        "pair": [
            *bos,
            first_text,
            *between,
            second_text,
            *template_items(vocabulary.last_token, 1),
        ],
        "special_tokens": special_tokens,
    }


def _bpe(vocabulary: Vocabulary, ids: Ids) -> Json:
    """BPE whose merges the file lists."""
    pre = PRE_TOKENIZERS[vocabulary.pre or "default"]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": _without_control_tokens(vocabulary),
        "ignore_merges": pre.ignore_merges,
    }
    if pre.byte_level:
        options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        byte_level = {"type": "ByteLevel"} | options
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": model,
            "decoder": byte_level,
        }
    escape = _metaspace(vocabulary.prepend_scheme)
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [escape, *splits]},
        "model": model | _byte_fallback(vocabulary),
        "decoder": _unescape(strips_space=vocabulary.prepend_scheme != "never"),
    }


def _without_control_tokens(vocabulary: Vocabulary) -> list[str]:
    """The file's merges, but for those that could make a control token out of a user's text."""
    barred: set[str] = set()
    for piece, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=True):
        if kind == CONTROL and len(piece) <= LONGEST_PIECE:
            barred.update(f"{piece[:cut]} {piece[cut:]}" for cut in range(1, len(piece)))
    return [merge for merge in vocabulary.merges if merge not in barred]


def _characters(vocabulary: Vocabulary, ids: Ids) -> Json:
    """Added tokens are found first, and each other character is a token: BPE with no merges."""
    unknown = vocabulary.spelling(vocabulary.unknown_token_id)
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": [], "unk_token": unknown},
        "decoder": {"type": "Fuse"},
    }


def _as_plain_text(piece: str, kind: int) -> str:
    """The file spells an ordinary token's bytes in byte-level BPE's alphabet."""
    if kind == NORMAL:
        with contextlib.suppress(KeyError, UnicodeDecodeError):
            return bytes(BYTE_ALPHABET[letter] for letter in piece).decode()
    return piece


def _sentence_piece_bpe(vocabulary: Vocabulary, ids: Ids) -> Json:
    """A space goes before the text, and after each special token, even where there is one."""
    adds_space = vocabulary.add_space_prefix is not False
    steps = [{"type": "Prepend", "prepend": SPACE}] if adds_space else []
    model = {"type": "BPE", "vocab": ids, "merges": _merges_from_scores(vocabulary, ids)}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*steps, ESCAPE_SPACES]},
        "model": model | _byte_fallback(vocabulary),
        "decoder": _unescape(strips_space=adds_space),
    }


def _merges_from_scores(vocabulary: Vocabulary, ids: Ids) -> list[str]:
    """SentencePiece joins whichever neighbours make the piece with the best score.

    As BPE merges, that is every way to cut a piece into two others, with the best piece first.
    Runs of spaces have equal scores, and SentencePiece then takes the leftmost pair, so that one
    run grows as far as it can. Putting longer pieces and longer left halves first does the same.
    """
    scores = vocabulary.scores or [0.0] * len(ids)
    pieces = [
        piece
        for piece, kind in zip(ids, vocabulary.token_type, strict=False)
        if kind == NORMAL and len(piece) <= LONGEST_PIECE and " " not in piece
    ]
    pieces.sort(key=len, reverse=True)
    pieces.sort(key=lambda piece: scores[ids[piece]], reverse=True)
    merges = []
    for piece in pieces:
        for cut in range(len(piece) - 1, 0, -1):
            if piece[:cut] in ids and piece[cut:] in ids:
                merges.append(f"{piece[:cut]} {piece[cut:]}")
    return merges


def _unigram(vocabulary: Vocabulary, ids: Ids) -> Json:
    steps: list[Json] = []
    if vocabulary.precompiled_charsmap:
        table = bytes(value & 0xFF for value in vocabulary.precompiled_charsmap)
        encoded = base64.b64encode(table).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    if vocabulary.remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z"}, "content": ""})
        steps.append({"type": "Replace", "pattern": {"Regex": " +"}, "content": " "})
    escape = _metaspace("always" if vocabulary.add_space_prefix else "never")
    pieces = list(zip(ids, vocabulary.scores or [0.0] * len(ids), strict=False))
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": escape,
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.unknown_token_id},
        "decoder": escape,
    }


def _word_piece(vocabulary: Vocabulary, ids: Ids) -> Json:
    """GGUF marks the pieces that begin a word, where BERT marks those that go on with one."""
    pieces = {}
    for (piece, token), kind in zip(ids.items(), vocabulary.token_type, strict=False):
        if kind == NORMAL:
            piece = piece.removeprefix(SPACE) if piece.startswith(SPACE) else f"##{piece}"
        pieces[piece] = token
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": vocabulary.strip_accents,
            "lowercase": vocabulary.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": pieces,
            "unk_token": vocabulary.spelling(vocabulary.unknown_token_id),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _metaspace(prepend_scheme: str) -> Json:
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": prepend_scheme,
        "split": False,
    }


def _byte_fallback(vocabulary: Vocabulary) -> Json:
    return {"byte_fallback": True, "unk_token": vocabulary.spelling(vocabulary.unknown_token_id)}


def _unescape(*, strips_space: bool) -> Json:
    """The decoder of pieces that are spelled as SentencePiece spells them."""
    steps: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strips_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


# By `tokenizer.ggml.model`.
KINDS: dict[str, Callable[[Vocabulary, Ids], Json]] = {
    "gpt2": _bpe,
    "gemma4": _bpe,
    "llama": _sentence_piece_bpe,
    "t5": _unigram,
    "bert": _word_piece,
}
