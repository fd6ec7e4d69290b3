"""A checkpoint's tokenizer, exactly as its tokenizer.json defines it."""

import bisect
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

import tokenizers

from inferry.checkpoints import tokenizer_parts, word_pieces
from inferry.checkpoints.folder import TOKENIZER, WORD_PIECES, Checkpoint, no_tokenizer
from inferry.checkpoints.tokenizer_parts import TOKEN_FLAGS
from inferry.core.errors import CheckpointError
from inferry.core.results import Tokenization, TokenizerInfo
from inferry.system.turns import Turns

# Put inside a special token's spelling, it keeps the spelling from being parsed as that token.
# Two noncharacters, which Unicode keeps for such internal use.
QUOTE_MARK = "\ufdd0\ufdef"
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
LONG_TEXT = 2**13  # Encoding takes over 100 bytes a character, so longer texts take turns.
# A token spelled like <|this|>, <|this> or <this|> can be quoted, whether or not it is flagged as
# special. Makers clear that flag on the markers of calls, so that decoding does not drop them.
BARRED_TOKEN = re.compile(r"<[|｜][^<>]{1,64}>|<[^<>]{1,64}[|｜]>")
TAG = re.compile("<.*>")
# Surya 2.5's labels and coordinates. They are a reply's content, however the file flags them.
LAYOUT_TOKEN = re.compile(r"<\|(\d{1,4}|box|[A-Z][a-z]+(-[A-Z][a-z]+)*)\|>")
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells visible bytes as themselves, and the others from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    alphabet = {chr(byte): byte for byte in visible}
    for index, byte in enumerate(hidden):
        alphabet[chr(256 + index)] = byte
    return alphabet


BYTE_ALPHABET = _byte_alphabet()


class Quoter:
    """Marks some tokens' spellings in a text, so that they will be encoded as plain text.

    Each must be one of the tokenizer's `markers`, or match BARRED_TOKEN.
    """

    def __init__(self, spellings: Iterable[str]) -> None:
        rests: dict[str, list[str]] = {}
        for spelling in spellings:
            rests.setdefault(spelling[0], []).append(re.escape(spelling[1:]))
        # Only the first letter of each is matched, so that those that overlap are all found.
        starts = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._starts = re.compile("|".join(starts) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._starts.sub(lambda match: match[0] + QUOTE_MARK, text)


class Tokenizer:
    """Turns text into a model's tokens, and tokens back into text or bytes."""

    def __init__(self, checkpoint: Checkpoint, overrides: dict[str, Any] | None = None) -> None:
        self.config = checkpoint.read_optional("tokenizer_config.json") | (overrides or {})
        declared = checkpoint.read_optional("special_tokens_map.json") | self.config
        spellings = {role: _spelling(declared.get(role)) for role in ROLES}
        self.roles = {role: spelling for role, spelling in spellings.items() if spelling}
        self._tokenizer = _read(checkpoint, self.roles)
        word_pieces.apply_settings(self._tokenizer, self.config)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._long_texts = Turns(1)
        self._add_declared_tokens(checkpoint)
        self.size: int = self._tokenizer.get_vocab_size()

        steps = tokenizer_parts.steps_of(self._tokenizer.decoder)
        kinds = {step["type"] for step in steps}
        self._spells_as_is = kinds == {"Fuse"}  # A vocabulary of characters, such as Surya's.

        added = self._tokenizer.get_added_tokens_decoder()
        self._added = {token: entry.content for token, entry in added.items()}
        self.special = {
            token: entry.content
            for token, entry in added.items()
            if entry.special and not (self._spells_as_is and LAYOUT_TOKEN.fullmatch(entry.content))
        }

        # Generation needs each token's bytes, which only these kinds define.
        self.spells_bytes = self._spells_as_is or bool(
            kinds & {"ByteLevel", "ByteFallback", "Metaspace", "Replace"}
        )
        self._byte_level = "ByteLevel" in kinds
        # SentencePiece puts a space before a text's first word, and takes it away in decoding.
        self.strips_first_space = "Strip" in kinds or any(
            step.get("prepend_scheme", "never") != "never" for step in steps
        )

    def _add_declared_tokens(self, checkpoint: Checkpoint) -> None:
        """Some checkpoints list a token only in tokenizer_config.json."""
        known = {entry.content for entry in self._tokenizer.get_added_tokens_decoder().values()}
        try:
            declared = self.config.get("added_tokens_decoder") or {}
            for _, fields in sorted(declared.items(), key=lambda entry: int(entry[0])):
                if fields["content"] not in known:
                    flags = {name: fields[name] for name in TOKEN_FLAGS if name in fields}
                    self._tokenizer.add_tokens([tokenizers.AddedToken(fields["content"], **flags)])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            path = checkpoint.folder / "tokenizer_config.json"
            raise CheckpointError(f"{path} has a damaged added_tokens_decoder: {error}") from None

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(piece)
        return token

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it; empty for a row that only pads the model's."""
        return self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a reply, which may be only a part of a character."""
        piece = self.piece(token)
        if self._spells_as_is:
            return piece.encode()
        if self._byte_level:
            if token in self._added:  # These are spelled as plain text, not in the byte alphabet.
                return self._added[token].encode()
            try:
                return bytes([BYTE_ALPHABET[letter] for letter in piece])
            except KeyError:
                return piece.encode()
        # SentencePiece spells added tokens as it does the others: "▁▁▁" is three spaces.
        if match := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    def encode(
        self, text: str, *, add_special_tokens: bool, offsets: bool = False
    ) -> tokenizers.Encoding:
        """Special tokens are parsed, unless they went through a `Quoter`."""
        tokenizer = self._quoting_tokenizer if QUOTE_MARK in text else self._tokenizer
        # Only the batch calls release the GIL.
        encode = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
        with self._turn_for(len(text)):
            return encode([text], add_special_tokens=add_special_tokens)[0]

    def encode_parts(
        self, parts: str | list[str] | tuple[str, str], *, add_special_tokens: bool, offsets: bool
    ) -> tokenizers.Encoding:
        """A text, its words, or a pair of texts."""
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        size = len(parts) if isinstance(parts, str) else sum(map(len, parts))
        with self._turn_for(size):
            return encode(
                [parts],
                is_pretokenized=isinstance(parts, list),
                add_special_tokens=add_special_tokens,
            )[0]

    def _turn_for(self, characters: int) -> contextlib.AbstractContextManager[object]:
        """Long texts are encoded one at a time. A short one never waits."""
        return (
            self._long_texts.take(characters)
            if characters > LONG_TEXT
            else contextlib.nullcontext()
        )

    def describe(self, chat_template: str | None = None) -> TokenizerInfo:
        kind = self.config.get("tokenizer_class")
        return TokenizerInfo(
            tokenizer_class=kind if isinstance(kind, str) else None,
            special_tokens=self.roles,
            chat_template=chat_template,
        )

    def decoded_size(self, tokens: list[int]) -> int:
        """How many bytes their text has, which this does not build."""
        return sum(len(self.token_bytes(token)) * count for token, count in Counter(tokens).items())

    def decode(self, tokens: list[int]) -> str:
        if self._byte_level:  # The library would take an added "ü" for a byte.
            return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    @staticmethod
    def unquoted_offsets(text: str, offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Offsets into a quoted text, as offsets into the text without its marks."""
        marks: list[int] = []  # The position of every character of a mark.
        for match in re.finditer(QUOTE_MARK, text):
            marks.extend(range(match.start(), match.end()))
        return [
            (start - bisect.bisect_left(marks, start), end - bisect.bisect_left(marks, end))
            for start, end in offsets
        ]

    def encode_continuation(self, text: str) -> list[int]:
        """Text from the middle of a reply: no space is put before it, and no marker is parsed."""
        return self._continuing_encoder(text)

    def text_encoder(self, markers: Collection[int]) -> Callable[[str], list[int]]:
        """Encodes text with no space before it, and with these tokens' spellings as plain text.

        So are those of all special tokens.
        """
        parts = tokenizer_parts.describe(self._tokenizer)
        parts.normalizers[:] = [step for step in parts.normalizers if step["type"] != "Prepend"]
        for step in parts.pre_tokenizers:
            if step["type"] == "Metaspace":
                step["prepend_scheme"] = "never"
            elif step["type"] == "ByteLevel":
                step["add_prefix_space"] = False
        for token in parts.added_tokens.keys() & markers:
            parts.added_tokens[token]["special"] = True
        variant = tokenizer_parts.assemble(parts, self._tokenizer)
        variant.encode_special_tokens = True  # That is, as text.

        def encode(text: str) -> list[int]:
            if len(text) <= LONG_TEXT:  # Grammars ask often, and a batch of one costs more.
                return list(variant.encode(text, add_special_tokens=False).ids)
            with self._long_texts.take(len(text)):
                return list(variant.encode_batch_fast([text], add_special_tokens=False)[0].ids)

        return encode

    def first_tokens(self) -> list[int]:
        """What the tokenizer puts before every text, such as a BOS token."""
        encoding = self._tokenizer.encode("a")
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    @cached_property
    def markers(self) -> set[int]:
        """The special tokens, and the other added ones that are spelled like <this>."""
        tags = {token for token, spelling in self._added.items() if TAG.fullmatch(spelling)}
        return tags | self.special.keys()

    @cached_property
    def _quoting_tokenizer(self) -> tokenizers.Tokenizer:
        """A variant that looks for the quotable tokens first, and drops the quote marks afterwards.

        Its normalizer drops the marks. A token that is flagged as `normalized` is looked for after
        that, when its spelling is whole again, so no quotable token may keep the flag.
        """
        parts = tokenizer_parts.describe(self._tokenizer)
        parts.normalizers.insert(
            0, {"type": "Replace", "pattern": {"String": QUOTE_MARK}, "content": ""}
        )
        for token, fields in parts.added_tokens.items():
            if token in self.markers or BARRED_TOKEN.fullmatch(fields["content"]):
                fields["normalized"] = False
        return tokenizer_parts.assemble(parts, self._tokenizer)

    @cached_property
    def _continuing_encoder(self) -> Callable[[str], list[int]]:
        return self.text_encoder(self.markers)


def details_of(encoding: tokenizers.Encoding, context: int) -> Tokenization:
    return Tokenization(
        tokens=encoding.ids,
        context=context,
        pieces=encoding.tokens,
        offsets=encoding.offsets,
        word_ids=encoding.word_ids,
        type_ids=encoding.type_ids,
        attention_mask=encoding.attention_mask,
        special_tokens_mask=encoding.special_tokens_mask,
    )


def _read(checkpoint: Checkpoint, roles: dict[str, str]) -> tokenizers.Tokenizer:
    if not checkpoint.has(TOKENIZER):
        if checkpoint.has(WORD_PIECES):
            return word_pieces.build(checkpoint, roles)
        raise no_tokenizer(checkpoint.source)
    definition = checkpoint.read_text(TOKENIZER)
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # The library raises nothing more specific, and may panic.
        raise CheckpointError(f"{checkpoint.path_of(TOKENIZER)} is damaged: {error}") from None


def _spelling(declared: object) -> str | None:
    spelling = declared.get("content") if isinstance(declared, dict) else declared
    return spelling if isinstance(spelling, str) else None
