"""A chat's conversation, and the file that it is saved in."""

import base64
import io
import json
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.translation import read_data_uri
from inferry.system.files import printable, read_text, real_path, write_atomically

VERSION = 1
UNSEEN_IMAGE = "[An image, which this model cannot see]"


class TextPart(msgspec.Struct, tag="text"):
    text: str


class ImageUrl(msgspec.Struct):
    url: str  # A data URI, so that a saved conversation needs no other file.


class ImagePart(msgspec.Struct, tag="image_url"):
    image_url: ImageUrl

    @classmethod
    def read(cls, path: Path, limits: Limits) -> Self:
        """It decodes the file, so that a damaged one never joins a conversation."""
        from PIL import Image  # Slow to import.

        from inferry.media.images import FORMATS, ImageFile, image_input

        image = image_input(path)
        ImageFile.of(image, limits).decode(0)
        kind = Image.open(io.BytesIO(image.data), formats=FORMATS).get_format_mimetype()
        return cls(ImageUrl(f"data:{kind};base64,{base64.b64encode(image.data).decode()}"))


class Message(msgspec.Struct, omit_defaults=True):
    """One message, in OpenAI's form."""

    role: Literal["system", "user", "assistant"]
    content: str | list[TextPart | ImagePart]
    reasoning_content: str | None = None

    @classmethod
    def question(cls, text: str, images: list[ImagePart]) -> Self:
        return cls("user", [*images, TextPart(text)] if images else text)

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.content if isinstance(part, ImagePart)]

    def without_images(self) -> "Message":
        text = "\n".join([UNSEEN_IMAGE] * len(self.images) + [self.text])
        return msgspec.structs.replace(self, content=text)


class _File(msgspec.Struct, kw_only=True):
    version: int = VERSION
    model: str | None = None  # The one in use when it was saved.
    messages: list[Message]


class Conversation:
    """The system message, and all that has been said since.

    It keeps every message, even those that no longer fit the model's context.
    """

    def __init__(self, system: str | None, messages: list[Message]) -> None:
        self.system = system
        self.messages = messages
        self.first_seen = 0  # The model is not shown the messages before this one.

    def prompt(self, first: int, question: Message, *, sees: bool) -> list[dict[str, Any]]:
        """The messages from `first` on and a new question, for a model that `sees` or does not."""
        messages = [*self._opening(), *self.messages[first:], question]
        if not sees:
            messages = [message.without_images() for message in messages]
        prompt: list[dict[str, Any]] = msgspec.to_builtins(messages)
        return prompt

    def halfway_from(self, first: int) -> int:
        """The first question in the later half of the messages from `first` on, or their end."""
        middle = first + max(1, (len(self.messages) - first) // 2)
        later = range(middle, len(self.messages))
        return next((at for at in later if self.messages[at].role == "user"), len(self.messages))

    def save(self, path: Path, model: str) -> None:
        """Writes the file whole or not at all. A link stays a link."""
        file = _File(model=model, messages=[*self._opening(), *self.messages])
        text = json.dumps(msgspec.to_builtins(file), ensure_ascii=False, indent=2) + "\n"
        write_atomically(real_path(path), text.encode(errors="replace"))

    @classmethod
    def load(cls, path: Path) -> tuple[Self, str | None]:
        """A saved conversation, and the model that it was held with."""
        text = read_text(path)
        try:
            file = _read_file(text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"cannot load {printable(path)}: {error}") from None
        messages = file.messages
        has_system = bool(messages) and messages[0].role == "system"
        system = messages.pop(0).text if has_system else None
        return cls(system, messages), file.model

    def _opening(self) -> list[Message]:
        return [] if self.system is None else [Message("system", self.system)]


def _read_file(text: str) -> _File:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"it is not JSON ({error})") from None
    if not (isinstance(fields, dict) and "messages" in fields):
        raise InvalidRequestError("it has no messages, so it is no saved conversation")
    if fields.get("version", VERSION) != VERSION:
        raise InvalidRequestError(
            f"it has the version {fields['version']!r}, and this release reads {VERSION}"
        )
    file = checks.record("", fields, _File)
    for index, message in enumerate(file.messages):
        for image in message.images:
            read_data_uri(f"the image in messages[{index}]", image.image_url.url)
    return file
