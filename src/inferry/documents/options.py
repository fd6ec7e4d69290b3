"""The choices that a caller makes about how one document is read."""

from typing import Literal, Self, cast, get_args

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError

TextLayer = Literal["auto", "never", "only"]


class ReadOptions(msgspec.Struct, frozen=True):
    """Whether a PDF's own text is used, and the password that opens it."""

    text_layer: TextLayer = "auto"
    password: str | None = None

    @classmethod
    def of(cls, text_layer: object, password: object) -> Self:
        """Checks what a caller gave. No error repeats the password."""
        choice = checks.word("text_layer", text_layer, get_args(TextLayer))
        if password is not None and not _is_password(password):
            raise InvalidRequestError(
                "password must be Unicode text with no null character", param="password"
            )
        return cls(cast(TextLayer, choice), cast(str | None, password) or None)

    def __repr__(self) -> str:
        return f"ReadOptions(text_layer={self.text_layer!r})"


def _is_password(value: object) -> bool:
    """PDFium takes a C string in UTF-8, which holds neither a null nor a lone surrogate."""
    return isinstance(value, str) and not any(
        letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in value
    )
