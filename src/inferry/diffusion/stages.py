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
from inferry.core.drawing import Drawn, ImageSettings, Stage
from inferry.core.reports import Borrowed, Report
from inferry.diffusion.model import Order

PNG_KEY = "inferry"
CACHE_BYTES = 64 * 2**20  # Eight of klein's prompts.


class Reporter(Watcher, Protocol):
    def report(self, report: Report) -> None: ...

    def progress(self, stage: Stage, step: int, total: int) -> None: ...


class Stages:
    """One thread calls it."""

    def __init__(self, backend: DiffusionBackend, room: int, may_stay_loaded: bool) -> None:
        """`room` is the worker's share of the budget for weights and activations."""
        self._backend, self._room, self._may_stay_loaded = backend, room, may_stay_loaded
        self._embeddings: OrderedDict[Hashable, Embeddings] = OrderedDict()

    def run(self, order: Order, reporter: Reporter) -> None:
        """Every picture is denoised before any is decoded, so that each part loads once."""
        backend, first, count = self._backend, order.pictures[0], len(order.pictures)
        stays = self._make_room(order, reporter)

        @contextlib.contextmanager
        def stage(name: Stage, total: int) -> Iterator[None]:
            reporter.progress(name, 0, total)
            try:
                with backend.using(name, order.loras, reporter):
                    yield
            finally:
                if not stays:
                    backend.release(name)
                    backend.trim()

        def on_step(before: int, done: int) -> None:
            reporter.progress("denoise", before + done, count * first.steps)

        if (embeddings := self._embeddings.get(key := self._key(order))) is None:
            with stage("encode", 1):
                embeddings = backend.encode(first)
                reporter.progress("encode", 1, 1)
        self._remember(key, embeddings)
        with stage("denoise", count * first.steps):
            latents = [
                backend.denoise(settings, embeddings, partial(on_step, at * first.steps))
                for at, settings in enumerate(order.pictures)
            ]
        with stage("decode", count):
            for done, settings in enumerate(order.pictures, 1):
                image, flagged = backend.decode(settings, latents.pop(0))
                reporter.report(Drawn(to_png(image, settings), settings, flagged))
                reporter.progress("decode", done, count)

    def trim(self) -> None:
        self._embeddings.clear()
        self._release_all()

    def _release_all(self) -> None:
        for stage in self._backend.stages:
            self._backend.release(stage)
        self._backend.trim()

    def _make_room(self, order: Order, reporter: Reporter) -> bool:
        """Returns whether the weights stay loaded. A large picture may leave them no room."""
        backend, first = self._backend, order.pictures[0]
        size, adapters = (first.width, first.height), sum(file.size for file, _ in order.loras)
        weights = [backend.stage_bytes(stage) for stage in backend.stages]
        working = [backend.activation_bytes(stage, size) + adapters for stage in backend.stages]
        staged = max(map(sum, zip(weights, working, strict=True)))
        warm = sum(weights) + max(working)
        stays = self._may_stay_loaded and warm <= self._room
        if self._may_stay_loaded and not stays:
            self._release_all()
        if not stays and staged > self._room:
            reporter.report(Borrowed(staged - self._room, f"a picture of {size[0]}x{size[1]}"))
        return stays

    def _key(self, order: Order) -> Hashable:
        first, encoders = order.pictures[0], self._backend.stages["encode"]
        loras = tuple(
            (file.fingerprint, scale)
            for file, scale in order.loras
            if any(update.target.part in encoders for update in file.updates)
        )
        return first.prompt, first.negative_prompt, self._backend.is_guided(first), loras

    def _remember(self, key: Hashable, embeddings: Embeddings) -> None:
        self._embeddings[key] = embeddings
        self._embeddings.move_to_end(key)
        while sum(each.size for each in self._embeddings.values()) > CACHE_BYTES:
            self._embeddings.popitem(last=False)


def to_png(image: Image.Image, settings: ImageSettings) -> bytes:
    chunks, file = PngImagePlugin.PngInfo(), io.BytesIO()
    chunks.add_itxt(PNG_KEY, msgspec.json.encode(settings).decode())
    image.save(file, "PNG", pnginfo=chunks)
    return file.getvalue()
