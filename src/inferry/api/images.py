"""The handle of a text-to-image model, its jobs and its pictures."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferry.api.handle import Handle
from inferry.api.job import BaseJob
from inferry.core import checks
from inferry.core.images import FinishedImage, Lora, StageUpdate
from inferry.core.options import absolute
from inferry.core.paths import expand_home
from inferry.system.files import printable, write_atomically

if TYPE_CHECKING:
    from PIL.Image import Image

PathInput = str | os.PathLike[str]
Loras = (
    PathInput
    | Mapping[Any, float]
    | Iterable[PathInput | tuple[PathInput, float] | Mapping[str, Any]]
)


class GeneratedImage:
    """One picture. `png` is its file, which records its `settings`."""

    def __init__(self, finished: FinishedImage) -> None:
        self.png = finished.png
        self.settings = finished.settings
        self.flagged = finished.flagged
        self.seed = finished.settings.seed

    def __repr__(self) -> str:
        return f"<GeneratedImage {self.settings.width}x{self.settings.height}, seed {self.seed}>"

    @cached_property
    def image(self) -> "Image":
        """As a PIL image. Saved as a PNG, it keeps the record."""
        from PIL import PngImagePlugin

        image = PngImagePlugin.PngImageFile(io.BytesIO(self.png))
        chunks = PngImagePlugin.PngInfo()
        for key, text in image.text.items():
            chunks.add_itxt(key, text)
        image.encoderinfo = {"pnginfo": chunks}
        return image

    def save(self, path: PathInput) -> None:
        """Writes `png`, whole or not at all."""
        write_atomically(expand_home(path), self.png)


class ImageJob(BaseJob[StageUpdate, list[GeneratedImage]]):
    """A job that draws pictures. It works as `Job` does, with a `StageUpdate` for each step.

    Where it was cancelled, `result` raises `JobCancelledError`. Its ending always has the pictures
    that were finished.
    """

    @property
    def _updates(self) -> Sequence[StageUpdate]:
        return self._job.output.stages

    def _produced(self) -> list[GeneratedImage]:
        return list(map(GeneratedImage, self._job.output.pictures))


class ImageModel(Handle):
    """A text-to-image model. `Session.images` makes one."""

    def generate(self, prompt: str, **options: Any) -> list[GeneratedImage]:
        """Waits for the pictures. The options are those of `submit`."""
        with self.submit(prompt, **options) as job:
            return job.result()

    def submit(
        self,
        prompt: str,
        *,
        negative_prompt: str | None = None,
        size: str | tuple[int, int] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        n: int = 1,
        loras: Loras = (),
    ) -> ImageJob:
        """Starts a job, and returns at once. Picture `i` has the seed `seed + i`.

        A LoRA is a path, or one of the model's names for them; alone, or in a pair with its scale.
        A dict from them to their scales will do as well.
        """
        from inferry.protocols.openai.images import image_request

        request = image_request(
            prompt,
            negative_prompt=negative_prompt,
            size=size,
            steps=steps,
            guidance=guidance,
            seed=seed,
            n=n,
            loras=map(self._lora, _listed(loras)),
        )
        return ImageJob(self._supervisor, self._submit(request))

    def _lora(self, given: Any) -> Lora:
        from inferry.protocols.openai.images import lora

        source: Any
        if isinstance(given, Mapping) and given.keys() <= {"name", "scale"}:  # As over HTTP.
            source, scale = given.get("name"), given.get("scale")
        elif isinstance(given, tuple | list) and len(given) == 2:
            source, scale = given
        else:
            source, scale = given, 1
        named = self._supervisor.served_model(self._model).options.loras
        if isinstance(source, str) and source in named:
            return lora(source, scale)
        path = absolute("loras", source)
        return lora(printable(Path(source).name), scale, path)


def _listed(loras: Any) -> list[Any]:
    """The argument `loras` as a list, whichever of its forms it has."""
    is_pair = isinstance(loras, tuple) and len(loras) == 2 and isinstance(loras[1], int | float)
    is_record = isinstance(loras, Mapping) and isinstance(loras.get("name"), str | os.PathLike)
    if is_pair or is_record or isinstance(loras, str | os.PathLike):
        return [loras]
    if isinstance(loras, Mapping):
        return list(loras.items())
    return checks.items("loras", loras or ())
