"""What a worker runs: one runtime for each kind of model. Each imports only what it needs."""

import importlib
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

from inferry.backends.base import Backend
from inferry.backends.choice import BackendChoice
from inferry.checkpoints import kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Report, StepReports, Work
from inferry.core.requests import Request, purpose_of
from inferry.core.results import Answer, ModelInfo
from inferry.service.wire import Grant, Needs


class Opened(NamedTuple):
    """A model whose files are there, and whose backend is chosen."""

    checkpoint: Checkpoint
    choice: BackendChoice
    options: ModelOptions
    limits: Limits
    draft: Checkpoint | None = None  # What the option of that name leads to.

    def needs(self, backend: Backend, more_bytes: int = 0) -> Needs:
        """A CUDA GPU's memory is not the budget's."""
        weights = 0 if backend.device.startswith("cuda") else backend.weight_bytes
        has_two_kinds = kinds.has_two_kinds(self.checkpoint)
        return Needs(weights, backend.working_bytes + more_bytes, has_two_kinds=has_two_kinds)

    def describe(self, backend: Backend, grant: Grant, **more: Any) -> ModelInfo:
        return ModelInfo(
            source=self.options.source,
            revision=self.checkpoint.revision,
            architecture=backend.architecture,
            backend=self.choice.backend,
            device=backend.device,
            quantization=backend.precision,
            reason=self.choice.reason,
            instruction_set=backend.instruction_set,
            threads=grant.threads,
            weight_bytes=backend.weight_bytes,
            **more,
        )


class Services(NamedTuple):
    """What the worker does for a runtime. Any thread may use them."""

    publish: Callable[[StepReports], None]
    on_progress: Callable[[Progress], None]
    wake: Callable[[], None]  # Has a step that did nothing tried again.
    executor: Executor
    # Takes what the main thread should call before a stopped worker exits, such as to finish
    # writing a cache. The worker is killed if that takes more than a few seconds.
    before_exit: Callable[[Callable[[], None]], None] = lambda _: None


class Engine(Protocol):
    """The worker's main thread calls it."""

    def step(self) -> bool:
        """Returns whether another step could do more."""

    def cancel(self, key: int) -> None: ...

    def report(self, key: int, report: Report) -> None: ...

    def trim(self) -> None: ...


class Runtime(Protocol):
    """Making one checks the model, and takes no memory to speak of."""

    @property
    def backend(self) -> Backend: ...

    @property
    def needs(self) -> Needs: ...

    def load(self, grant: Grant, services: Services) -> tuple[Engine, ModelInfo]: ...

    def prepare(self, request: Request) -> Work | Answer | None:
        """Any thread may call it. None is for a request to another kind of model."""

    def trim(self) -> None: ...


def make_runtime(opened: Opened) -> Runtime:
    runtime: Runtime = importlib.import_module(f"{__name__}.{opened.choice.kind}").Runtime(opened)
    return runtime


def wrong_kind(request: Request, info: ModelInfo) -> UnsupportedModelError:
    words = {
        "text": "text generation",
        "vision": "questions about images",
        "text-to-image": "image generation",
        None: "that",
    }
    wanted = purpose_of(request)
    able = ", ".join(words.get(task, task) for task in info.tasks) or "no task that we have"
    return UnsupportedModelError(
        f"{info.source} cannot do {words.get(wanted, wanted)}; it can do {able}", param="model"
    )
