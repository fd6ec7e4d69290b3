"""The records of a text-to-image job: its settings, its progress and its pictures."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from inferry.core import checks
from inferry.core.limits import Limits

TEXT_TO_IMAGE = "text-to-image"
LARGEST_SEED = 2**63 - 1
RECORD_VERSION = 1

Stage = Literal["encode", "denoise", "decode"]
Size = tuple[int, int]  # Width and height.


class Lora(msgspec.Struct, frozen=True):
    """A LoRA that a request asks for."""

    name: str
    scale: float = 1.0
    path: str | None = None  # Otherwise the name is one of those in the model's options.


class ImageDefaults(msgspec.Struct, frozen=True, kw_only=True):
    """The size, steps and guidance that a request or a model sets. None leaves one open."""

    size: Size | None = None
    steps: int | None = None
    guidance: float | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "ImageDefaults":
        for name in values:
            checks.one_of("an image default", name, cls.__struct_fields__)
        steps, guidance = values.get("steps"), values.get("guidance")
        return cls(
            size=read_size(values.get("size")),
            steps=None if steps is None else checks.integer("steps", steps, 1),
            guidance=None if guidance is None else checks.number("guidance", guidance, 0, 1000),
        )

    def over(self, others: "ImageDefaults") -> "ImageDefaults":
        """These values, with those of `others` for any that are left open."""
        return ImageDefaults(
            size=self.size or others.size,
            steps=self.steps or others.steps,
            guidance=others.guidance if self.guidance is None else self.guidance,
        )

    def enforce(self, limits: Limits) -> None:
        limits.enforce("image_side", max(self.size or [0]), "size", "pixels a side")
        limits.enforce("image_steps", self.steps or 0, "steps")


class ImageSettings(msgspec.Struct, frozen=True, kw_only=True):
    """All that made one picture. Its PNG holds this as JSON, in the text chunk `inferry`."""

    version: int = RECORD_VERSION
    prompt: str
    negative_prompt: str | None
    seed: int
    width: int
    height: int
    steps: int
    guidance: float
    loras: list[tuple[str, float]]  # Names and scales.
    model: str  # A hub name, or the last part of a folder's path.
    revision: str | None
    parts: dict[str, str]  # Those from folders of their own, named likewise.
    family: str
    scheduler: str
    quantization: str
    vae_tile: int | None  # The side of the tiles, if it was decoded in any.


class StageUpdate(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """How far an image job has come. A stage begins at step 0, before its weights load."""

    stage: Stage
    step: int
    total: int  # Over all of the job's pictures.
    memory_bytes: int  # The worker's resident memory, and what it holds of a GPU's.


class FinishedImage(msgspec.Struct, frozen=True, tag=True):
    """One finished picture, as the worker reports it."""

    png: bytes
    settings: ImageSettings
    flagged: bool = False  # The checkpoint's safety checker has made it black.


def read_size(value: object) -> Size | None:
    """Reads `768x512` or a pair of numbers. None and `auto` leave the size to the model."""
    if value is None:
        return None
    sides = value
    if isinstance(value, str):
        if value == "auto":
            return None
        if match := re.fullmatch(r" *([0-9]{1,9}) *[xX×] *([0-9]{1,9}) *", value):
            sides = [int(match[1]), int(match[2])]
    if not (isinstance(sides, list | tuple) and len(sides) == 2):
        checks.refuse("size", "WIDTHxHEIGHT, such as 768x512", value)
    return checks.integer("size", sides[0], 1), checks.integer("size", sides[1], 1)
