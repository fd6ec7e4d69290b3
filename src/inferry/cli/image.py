"""`inferry image`: text to image."""

import contextlib
import os
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from inferry.cli import options, terminal
from inferry.cli.model_flags import GivenOptions, with_model_flags
from inferry.core.checks import format_size
from inferry.core.errors import InvalidRequestError
from inferry.core.events import Progress
from inferry.core.images import StageUpdate
from inferry.core.limits import Limits
from inferry.system.files import printable

STAGE_TITLES = {"encode": "Reading the prompt", "denoise": "Denoising", "decode": "Decoding"}


@with_model_flags
def image(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What to draw.")],
    model: options.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE.png", help="Several get -1, -2 and so on.")
    ],
    size: Annotated[str | None, Option(metavar="WxH", help="Such as 768x512.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Denoising steps.")] = None,
    guidance: Annotated[float | None, Option(metavar="X", help="The guidance scale.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The first picture's seed.")] = None,
    n: Annotated[int, Option("-n", "--n", metavar="N", help="How many pictures.")] = 1,
    negative_prompt: Annotated[
        str | None, Option(metavar="TEXT", help="What to steer away from.")
    ] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="FILE[:SCALE]", help="A LoRA; repeatable.")
    ] = None,
    *,
    model_options: GivenOptions,
    memory: options.Memory = None,
    limit: options.Limit = None,
    as_json: options.Json = False,
) -> None:
    """Draw a picture with a diffusion model.

    What is left out is the model's default. The PNG records the prompt, seed and settings.
    """
    limits = Limits().with_flags(limit or [])
    limits.enforce("n", n, "n")
    paths = [output]
    if n != 1:
        paths = [output.parent / f"{output.stem}-{at + 1}{output.suffix}" for at in range(n)]
    for path in paths:
        _check_output(path)
    display = terminal.ProgressDisplay()
    start = time.monotonic()
    peak_bytes = 0
    with terminal.open_session(display, memory=memory, limits=limits) as session:
        handle = session.images(model, **model_options)
        job = handle.submit(
            prompt,
            negative_prompt=negative_prompt,
            size=size,
            steps=steps,
            guidance=guidance,
            seed=seed,
            n=n,
            loras=[_read_lora(each) for each in lora or []],
        )
        try:
            for event in job:
                if isinstance(event, StageUpdate):
                    display(Progress(STAGE_TITLES[event.stage], event.step, event.total, "steps"))
                    peak_bytes = max(peak_bytes, event.memory_bytes)
        finally:  # An interruption or a failure keeps the pictures that were finished.
            job.cancel()
            *_, ending = job
            assert not isinstance(ending, StageUpdate)
            for path, picture in zip(paths, ending.result, strict=False):
                picture.save(path)
                if picture.flagged:
                    terminal.note(
                        f"inferry: the model's safety checker has made {printable(path)} black"
                    )
                if not as_json:
                    print(f"{printable(path)} (seed {picture.seed})")
        pictures = job.result()
        info = handle.load()
    terminal.note(f"{time.monotonic() - start:.1f} s, {format_size(peak_bytes)}; {info.summary()}")
    if as_json:
        terminal.print_json(
            [
                {
                    "path": str(path),
                    "seed": each.seed,
                    "flagged": each.flagged,
                    "settings": each.settings,
                }
                for path, each in zip(paths, pictures, strict=True)
            ]
        )


def _check_output(path: Path) -> None:
    """Refuses a path that cannot be written, before minutes are spent on the picture."""
    if path.suffix.lower() != ".png" or path.is_dir():
        raise InvalidRequestError(f"{printable(path)} is no .png file", param="output")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InvalidRequestError(
            f"{printable(path.parent)} is no folder that can be written", param="output"
        )


def _read_lora(text: str) -> tuple[str, float]:
    """From FILE or FILE:SCALE. A file whose own name ends like a scale is taken whole."""
    path, _, scale = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if path and not os.path.exists(text):  # noqa: PTH110 (pathlib's raises for a long name)
            return path, float(scale)
    return text, 1.0
