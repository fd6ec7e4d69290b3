"""One job's way through the stages, and what stays in memory between them and between jobs."""

import contextlib
import io
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Protocol

import msgspec
from PIL import Image, PngImagePlugin

from inferry.backends.diffusion import DiffusionBackend, Embeddings, Watcher
from inferry.core.images import FinishedImage, ImageSettings, Stage
from inferry.core.reports import Borrowed, Report
from inferry.diffusion.model import ImagePlan

PNG_KEY = "inferry"
CACHE_BYTES = 64 * 2**20  # Eight of klein's prompts.


class Reporter(Watcher, Protocol):
    """Where one job's reports and progress go."""

    def report(self, report: Report) -> None: ...

    def progress(self, stage: Stage, step: int, total: int) -> None: ...


class Stages:
    """Takes jobs through `encode`, `denoise` and `decode`, one at a time and in one thread.

    It decides when weights are released, and keeps the embeddings of recent prompts.
    """

    def __init__(self, backend: DiffusionBackend, room: int, may_stay_loaded: bool) -> None:
        """`room` is the worker's share of the budget for weights and activations."""
        self._backend = backend
        self._room = room
        self._may_stay_loaded = may_stay_loaded
        self._embeddings: OrderedDict[Hashable, Embeddings] = OrderedDict()

    def run(self, plan: ImagePlan, reporter: Reporter) -> None:
        """Every picture is denoised before any is decoded, so that each part loads once."""
        backend = self._backend
        first = plan.pictures[0]
        count = len(plan.pictures)
        stays_loaded = self._make_room(plan, reporter)

        @contextlib.contextmanager
        def stage(name: Stage, total: int) -> Iterator[None]:
            reporter.progress(name, 0, total)
            try:
                with backend.using(name, plan.loras, reporter):
                    yield
            finally:
                if not stays_loaded:
                    backend.release(name)
                    backend.trim()

        def on_step(before: int, done: int) -> None:
            reporter.progress("denoise", before + done, count * first.steps)

        key = self._embeddings_key(plan)
        embeddings = self._embeddings.get(key)
        if embeddings is None:
            with stage("encode", 1):
                embeddings = backend.encode(first)
                reporter.progress("encode", 1, 1)
        self._remember(key, embeddings)
        with stage("denoise", count * first.steps):
            latents = [
                backend.denoise(settings, embeddings, partial(on_step, index * first.steps))
                for index, settings in enumerate(plan.pictures)
            ]
        with stage("decode", count):
            for done, settings in enumerate(plan.pictures, 1):
                image, flagged = backend.decode(settings, latents.pop(0))
                reporter.report(FinishedImage(to_png(image, settings), settings, flagged))
                reporter.progress("decode", done, count)

    def trim(self) -> None:
        self._embeddings.clear()
        self._release_all()

    def _release_all(self) -> None:
        for stage in self._backend.stages:
            self._backend.release(stage)
        self._backend.trim()

    def _make_room(self, plan: ImagePlan, reporter: Reporter) -> bool:
        """Returns whether the weights stay loaded. A large picture may leave them no room."""
        backend = self._backend
        size = (plan.pictures[0].width, plan.pictures[0].height)
        adapters = sum(file.size for file, _ in plan.loras)
        weights = [backend.stage_bytes(stage) for stage in backend.stages]
        working = [backend.activation_bytes(stage, size) + adapters for stage in backend.stages]
        # The most bytes at any one time: with one stage's weights loaded, and with them all.
        staged = max(held + used for held, used in zip(weights, working, strict=True))
        warm = sum(weights) + max(working)
        stays_loaded = self._may_stay_loaded and warm <= self._room
        if self._may_stay_loaded and not stays_loaded:
            self._release_all()
        if not stays_loaded and staged > self._room:
            reporter.report(Borrowed(staged - self._room, f"a picture of {size[0]}x{size[1]}"))
        return stays_loaded

    def _embeddings_key(self, plan: ImagePlan) -> Hashable:
        """All that the embeddings depend on, which includes any LoRA on a text encoder."""
        first = plan.pictures[0]
        encoders = self._backend.stages["encode"]
        loras = tuple(
            (file.fingerprint, scale)
            for file, scale in plan.loras
            if any(update.target.part in encoders for update in file.updates)
        )
        return first.prompt, first.negative_prompt, self._backend.is_guided(first), loras

    def _remember(self, key: Hashable, embeddings: Embeddings) -> None:
        self._embeddings[key] = embeddings
        self._embeddings.move_to_end(key)
        while sum(each.size for each in self._embeddings.values()) > CACHE_BYTES:
            self._embeddings.popitem(last=False)


def to_png(image: Image.Image, settings: ImageSettings) -> bytes:
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt(PNG_KEY, msgspec.json.encode(settings).decode())
    file = io.BytesIO()
    image.save(file, "PNG", pnginfo=chunks)
    return file.getvalue()
