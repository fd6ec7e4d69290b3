"""A tokenizer.json, rebuilt from a GGUF file's vocabulary."""

from typing import Any, NamedTuple

import msgspec

from inferry.core.errors import UnsupportedModelError

Json = dict[str, Any]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # The values of `token_type`.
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
TURN_MARKERS = frozenset([*TURN_ENDS, "<start_of_turn>"])


class PreTokenizer(NamedTuple):
    """How byte-level BPE cuts a text into words before it merges."""

    pattern: str | None = None  # None for GPT-2's own.
    single_digits: bool = False
    ignore_merges: bool = False  # Whether a word in the vocabulary skips the merges.
    nfc: bool = False  # Whether the text is first put into Unicode's composed form.
    adds_bos: bool = False  # Where the file does not say.


def _word_pattern(digits: str = "", marks: str = "") -> str:
    """GPT-4's pattern. `digits` says how many go together, and `marks` also count as letters."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{marks}]+|\p{{N}}{digits}"
        rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_OTHER = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"{_OTHER}{_UPPER}*{_LOWER}+|{_OTHER}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2 = PreTokenizer()
_STARCODER = PreTokenizer(single_digits=True)
_LLAMA3 = PreTokenizer(_word_pattern(digits="{1,3}"), ignore_merges=True, adds_bos=True)
_DBRX = PreTokenizer(_word_pattern(digits="{1,3}"))
_QWEN2 = PreTokenizer(_word_pattern(), nfc=True)
# By `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": _GPT2,
    "phi-2": _GPT2,
    "granite-docling": _GPT2,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "refact": _STARCODER,
    "command-r": _STARCODER,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "lfm2": _LLAMA3,
    "dbrx": _DBRX,
    "smaug-bpe": _DBRX,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": PreTokenizer(_word_pattern(marks=r"\p{M}"), nfc=True),
    "tekken": PreTokenizer(_TEKKEN_PATTERN, ignore_merges=True, adds_bos=True),
}


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    """A GGUF file's tokenizer. The fields are its keys under `tokenizer.ggml`."""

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
        for values in (self.token_type, self.scores):
            if values and len(values) != len(self.tokens):
                raise ValueError("its lists of tokens, types and scores differ in length")
        for token, piece in enumerate(self.tokens[: len(self.token_type)]):
            if piece in TURN_MARKERS:  # Some exporters give these the type of ordinary text.
                self.token_type[token] = CONTROL

    def spelling(self, token: int | None) -> str | None:
        if token is None or not 0 <= token < len(self.tokens):
            return None
        return self.tokens[token]

    def roles(self) -> dict[str, str | None]:
        """The special tokens, as tokenizer_config.json names them."""
        return {
            "bos_token": self.spelling(self.bos_token_id),
            "eos_token": self.spelling(self.eos_token_id),
            "unk_token": self.spelling(self.unknown_token_id),
            "pad_token": self.spelling(self.padding_token_id),
        }

    def end_tokens(self) -> list[int]:
        """The tokens that end a reply: those that the file names, and any of TURN_ENDS."""
        candidates = [self.eos_token_id, self.eot_token_id, self.eom_token_id]
        for token, kind in enumerate(self.token_type):
            if kind == CONTROL and self.tokens[token] in TURN_ENDS:
                candidates.append(token)
        ends = [token for token in candidates if token is not None and self.spelling(token)]
        return list(dict.fromkeys(ends))

    def definition(self, source: str) -> Json:
        """The content of a tokenizer.json. `source` names the model in an error."""
        ids: dict[str, int] = {}
        for token, piece in enumerate(self.tokens):
            if piece in ids:  # Its id is kept, under a spelling that no merge makes.
                piece = f"<repeated {token}>"
            ids[piece] = token

        if self.model == "llama":
            parts = self._sentence_piece(ids)
            adds_bos = True
        elif self.model == "gpt2" and self.pre in PRE_TOKENIZERS:
            parts = self._byte_level(PRE_TOKENIZERS[self.pre])
            adds_bos = PRE_TOKENIZERS[self.pre].adds_bos
        else:
            raise UnsupportedModelError(
                f"{source} has the tokenizer {self.model[:50]!r} with the pre-tokenizer "
                f"{self.pre[:50]!r}; supported are SentencePiece, "
                f"and BPE with {', '.join(PRE_TOKENIZERS)}"
            )
        if self.add_bos_token is not None:
            adds_bos = self.add_bos_token

        parts["model"] |= {"type": "BPE", "vocab": ids}
        parts["added_tokens"] = self._added_tokens(ids)
        parts["post_processor"] = self._post_processor(adds_bos)
        return {"version": "1.0"} | parts

    def _added_tokens(self, ids: dict[str, int]) -> list[Json]:
        """The tokens that are found in a text by their spelling, and not made by merges."""
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = []
        for (piece, token), kind in zip(ids.items(), self.token_type, strict=False):
            if piece and kind in (UNKNOWN, CONTROL, USER_DEFINED):
                special = kind != USER_DEFINED
                added.append({"id": token, "content": piece, "special": special} | flags)
        return added

    def _post_processor(self, adds_bos: bool) -> Json:
        """The step that puts BOS and EOS tokens around a text, or around a pair of texts."""
        special_tokens: Json = {}

        def template_items(token: int | None) -> list[Json]:
            piece = self.spelling(token)
            if not piece:
                return []
            special_tokens[piece] = {"id": piece, "ids": [token], "tokens": [piece]}
            return [{"SpecialToken": {"id": piece, "type_id": 0}}]

        bos = template_items(self.bos_token_id) if adds_bos else []
        eos = template_items(self.eos_token_id) if self.add_eos_token else []
        first_text = {"Sequence": {"id": "A", "type_id": 0}}
        second_text = {"Sequence": {"id": "B", "type_id": 0}}
        return {
            "type": "TemplateProcessing",
            "single": [*bos, first_text, *eos],
            "pair": [*bos, first_text, second_text, *eos],
            "special_tokens": special_tokens,
        }

    def _byte_level(self, pre: PreTokenizer) -> Json:
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps: list[Json] = []
        if pre.single_digits:
            steps.append({"type": "Digits", "individual_digits": True})
        if pre.pattern:
            regex = {"Regex": pre.pattern}
            steps.append(
                {"type": "Split", "pattern": regex, "behavior": "Isolated", "invert": False}
            )
        steps.append(byte_level | {"use_regex": not pre.pattern})
        return {
            "normalizer": {"type": "NFC"} if pre.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": byte_level,
            "model": {"merges": self.merges, "ignore_merges": pre.ignore_merges},
        }

    def _sentence_piece(self, ids: dict[str, int]) -> Json:
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self.add_space_prefix:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": "▁",
                "prepend_scheme": "always" if self.add_space_prefix else "never",
                "split": False,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "merges": self._merges_from_scores(ids),
                "byte_fallback": True,
                "unk_token": self.spelling(self.unknown_token_id),
            },
        }

    def _merges_from_scores(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the piece with the best score.

        As BPE merges, that is every way to cut a piece into two others, with the best piece first.
        """
        kinds = self.token_type or [NORMAL] * len(ids)
        scores = self.scores or [0.0] * len(ids)
        pieces = [piece for piece in ids if kinds[ids[piece]] == NORMAL and len(piece) < 256]
        pieces.sort(key=lambda piece: -scores[ids[piece]])
        merges = []
        for piece in pieces:
            for cut in range(1, len(piece)):
                if piece[:cut] in ids and piece[cut:] in ids:
                    merges.append((piece[:cut], piece[cut:]))
        return merges
