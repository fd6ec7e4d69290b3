"""A tokenizer.json, rebuilt from a GGUF file's vocabulary."""

from typing import Any, NamedTuple

import msgspec

from inferry.core.errors import UnsupportedModelError

Json = dict[str, Any]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
# A file names one end token, and its makers' template may use another.
TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
)


class Splitting(NamedTuple):
    """How byte-level BPE cuts a text before it merges."""

    pattern: str | None = None  # None for GPT-2's own.
    single_digits: bool = False
    whole_words: bool = False  # Whether a word in the vocabulary skips the merges.
    composed: bool = False  # Unicode's NFC.
    begins: bool = False  # Whether it adds a BOS token, where the file does not say.


def _pattern(digits: str, marks: str = "") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{marks}]+|\p{{N}}{digits}"
        rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_OTHER, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN = (
    rf"{_OTHER}{_UPPER}*{_LOWER}+|{_OTHER}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By `tokenizer.ggml.pre`.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 granite-docling": Splitting(),
        "smollm starcoder refact command-r": Splitting(single_digits=True),
        "llama3 llama-v3 llama-bpe lfm2": Splitting(
            _pattern("{1,3}"), whole_words=True, begins=True
        ),
        "dbrx smaug-bpe": Splitting(_pattern("{1,3}")),
        "qwen2 deepseek-r1-qwen": Splitting(_pattern(""), composed=True),
        "qwen35": Splitting(_pattern("", r"\p{M}"), composed=True),
        "tekken": Splitting(_TEKKEN, whole_words=True, begins=True),
    }.items()
    for name in names.split()
}


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    """The keys under `tokenizer.ggml`."""

    model: str
    pre: str = "default"
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True

    def __post_init__(self) -> None:
        if any(each and len(each) != len(self.tokens) for each in (self.token_type, self.scores)):
            raise ValueError("its lists of tokens, types and scores differ in length")

    def spelling(self, token: int | None) -> str | None:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else None

    def roles(self) -> dict[str, str | None]:
        ids = (self.bos_token_id, self.eos_token_id, self.unknown_token_id, self.padding_token_id)
        names = ("bos_token", "eos_token", "unk_token", "pad_token")
        return dict(zip(names, map(self.spelling, ids), strict=True))

    def end_tokens(self) -> list[int]:
        named = [self.eos_token_id, self.eot_token_id, self.eom_token_id]
        spelled = (
            token
            for token, kind in enumerate(self.token_type)
            if kind in (CONTROL, USER_DEFINED) and self.tokens[token] in TURN_ENDS
        )
        return list(
            dict.fromkeys(
                token for token in [*named, *spelled] if token is not None and self.spelling(token)
            )
        )

    def definition(self, source: str) -> Json:
        ids: dict[str, int] = {}
        for token, piece in enumerate(self.tokens):  # A repeated piece keeps its id, unused.
            ids[f"<repeated {token}>" if piece in ids else piece] = token
        if self.model == "llama":
            parts, begins = self._sentence_piece(ids), True
        elif self.model == "gpt2" and (splitting := SPLITTINGS.get(self.pre)):
            parts, begins = self._byte_level(splitting), splitting.begins
        else:
            raise UnsupportedModelError(
                f"{source} has the tokenizer {self.model[:50]!r} with the pre-tokenizer "
                f"{self.pre[:50]!r}; supported are SentencePiece, "
                f"and BPE with {', '.join(SPLITTINGS)}"
            )
        parts["model"] |= {"type": "BPE", "vocab": ids}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        parts["added_tokens"] = [
            {"id": token, "content": piece, "special": kind != USER_DEFINED or piece in TURN_ENDS}
            | flags
            for (piece, token), kind in zip(ids.items(), self.token_type, strict=False)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and piece
        ]
        parts["post_processor"] = self._framing(
            begins if self.add_bos_token is None else self.add_bos_token
        )
        return {"version": "1.0"} | parts

    def _framing(self, begins: bool) -> Json:
        ends = (
            self.bos_token_id if begins else None,
            self.eos_token_id if self.add_eos_token else None,
        )
        known = {piece: token for token in ends if (piece := self.spelling(token))}
        first, last = (
            [{"SpecialToken": {"id": piece, "type_id": 0}}]
            if (piece := self.spelling(token))
            else []
            for token in ends
        )
        one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*first, one, *last],
            "pair": [*first, one, other, *last],
            "special_tokens": {
                piece: {"id": piece, "ids": [token], "tokens": [piece]}
                for piece, token in known.items()
            },
        }

    def _byte_level(self, splitting: Splitting) -> Json:
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps: list[Json] = [
            {"type": "Digits", "individual_digits": True}
        ] * splitting.single_digits
        if splitting.pattern:
            steps.append(
                {
                    "type": "Split",
                    "pattern": {"Regex": splitting.pattern},
                    "behavior": "Isolated",
                    "invert": False,
                }
            )
        steps.append(level | {"use_regex": not splitting.pattern})
        return {
            "normalizer": {"type": "NFC"} if splitting.composed else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": level,
            "model": {"merges": self.merges, "ignore_merges": splitting.whole_words},
        }

    def _sentence_piece(self, ids: dict[str, int]) -> Json:
        """It joins whichever neighbours make the piece with the best score."""
        kinds, scores = self.token_type or [NORMAL] * len(ids), self.scores or [0.0] * len(ids)
        joinable = (
            piece for piece, token in ids.items() if kinds[token] == NORMAL and len(piece) < 256
        )
        merges = [
            (piece[:at], piece[at:])
            for piece in sorted(joinable, key=lambda piece: -scores[ids[piece]])
            for at in range(1, len(piece))
            if piece[:at] in ids and piece[at:] in ids
        ]
        prefix = self.add_space_prefix
        spaces = {
            "replacement": "▁",
            "prepend_scheme": "always" if prefix else "never",
            "split": False,
        }
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefix
        return {
            "pre_tokenizer": {"type": "Metaspace"} | spaces,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "merges": merges,
                "byte_fallback": True,
                "unk_token": self.spelling(self.unknown_token_id),
            },
        }
