"""The runtime of text-to-image models."""

import os
from functools import partial

from inferry.backends.diffusion import DiffusionBackend
from inferry.checkpoints.diffusion import DiffusionCheckpoint
from inferry.core import requests
from inferry.core.images import TEXT_TO_IMAGE
from inferry.core.reports import Accepted, Work
from inferry.core.results import Answer, ModelInfo
from inferry.diffusion.engine import Engine
from inferry.diffusion.model import ImageModel
from inferry.diffusion.stages import CACHE_BYTES, Stages
from inferry.service.runtimes import Opened, Services
from inferry.service.wire import Grant, Needs

# PyTorch's threads take turns with our kernels', and would spin for milliseconds after each turn.
OPENMP = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "0"}
SPARE_BYTES = 64 * 2**20  # For activations and LoRAs. A job that needs more borrows it.


class Runtime:
    def __init__(self, opened: Opened) -> None:
        self._opened, options = opened, opened.options
        checkpoint = DiffusionCheckpoint(opened.checkpoint, options)
        # A damaged file is refused before the libraries' slow imports.
        tensors = {name: part.open_tensors() for name, part in checkpoint.parts.items()}
        os.environ.update(OPENMP | os.environ)
        from inferry.backends.torch.diffusion.backend import TorchDiffusion

        self.backend: DiffusionBackend = TorchDiffusion(checkpoint, tensors, options, opened.limits)
        backend = self.backend
        self._model = ImageModel(checkpoint, options, opened.limits, backend)
        size = self._model.defaults.size or (0, 0)
        weights = [backend.stage_bytes(stage) for stage in backend.stages]
        usual = max(backend.activation_bytes(stage, size) for stage in backend.stages)
        # Warm weights take the room that a usual picture would otherwise borrow.
        self._staged_room = max(weights) + SPARE_BYTES
        self._warm_room = sum(weights) + SPARE_BYTES + usual
        room = self._staged_room if options.staged else self._warm_room
        held = max(weights) if options.staged else sum(weights)
        self.needs = Needs(
            held,
            room - held + backend.working_bytes + CACHE_BYTES,
            spared_bytes=room - self._staged_room if options.staged is None else 0,
        )

    def load(self, grant: Grant, services: Services) -> tuple[Engine, ModelInfo]:
        """The weights wait for the first request that is good."""
        backend, tight = self.backend, bool(self._opened.options.staged or grant.spares)
        warm = backend.start(grant.threads, not tight)
        stages = Stages(backend, self._staged_room if tight else self._warm_room, warm)
        self._engine = Engine(backend, stages, services.publish, services.on_progress)
        return self._engine, self._opened.describe(
            backend,
            grant,
            tasks=[TEXT_TO_IMAGE],
            image_defaults=self._model.defaults,
            staged=not warm,
        )

    def prepare(self, request: requests.Request) -> Work | Answer | None:
        if not isinstance(request, requests.ImageRequest):
            return None
        return Work([Accepted(0)], partial(self._engine.add, self._model.plan(request)))

    def trim(self) -> None:
        pass
