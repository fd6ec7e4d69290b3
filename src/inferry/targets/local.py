"""The target that runs work on this process's own workers."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor

from inferry.core import errors
from inferry.core.chat import ImageInput, Message
from inferry.core.events import Update
from inferry.core.limits import FULL_WINDOW
from inferry.core.options import ModelOptions
from inferry.core.reports import failure_of
from inferry.core.requests import ChatPrompt, GenerateRequest
from inferry.core.sampling import Sampling
from inferry.protocols.call import FetchImages
from inferry.protocols.fields import UnknownFields
from inferry.protocols.openai.messages import ConstraintFields, read_constraint
from inferry.protocols.rows import RowContext, answer_row
from inferry.service.catalog import Catalog, CatalogConfig
from inferry.service.fingerprints import fingerprint, served_fingerprint
from inferry.service.supervisor import Supervisor
from inferry.system.concurrency import Gate
from inferry.targets.base import VisionModel
from inferry.targets.identity import catalog_fingerprints
from inferry.targets.pacing import Backoff, CongestionWindow, Pacer, Pacing
from inferry.targets.records import (
    CANCELLED,
    Completion,
    Row,
    RowReply,
    SendError,
    SendFailure,
    TokenScore,
    VisionRequest,
)
from inferry.targets.retries import Retries, TargetHealth, outage_backoff
from inferry.targets.streaming import Chunk, read_stream

THREADS = 4  # For large bodies and replies.
LOAD_TRIES = 3  # For a worker that dies as it loads.
DOWNLOAD_PATIENCE_SECONDS = 7  # It is short, since a machine with no network fails in the same way.
# Rows have no timeout: they may wait behind interactive jobs for any length of time.
ROW_PACING = Pacing(FULL_WINDOW, timeout=1e9)
OVERLOAD_BACKOFF = Backoff(step=1, longest=1)
# A model that failed to load with one of these would fail for every row.
PERMANENT_LOAD_ERRORS = (
    errors.ModelNotFoundError,
    errors.DownloadError,
    errors.CheckpointError,
    errors.UnsupportedModelError,
    errors.InvalidRequestError,
    errors.MemoryBudgetError,
)


def local_model(supervisor: Supervisor, name: str, identity: str) -> VisionModel:
    """The model that this supervisor has under this name."""
    catalog = Catalog(supervisor, CatalogConfig({name: supervisor.served_model(name).options}))
    return VisionModel(identity, lambda pacing: LocalTarget(catalog, pacing=pacing))


class LocalTarget:
    """A `Target` that submits jobs to a catalog's supervisor.

    A row runs as a background job, which gives way to interactive ones. A vision request goes to
    the catalog's first model. `fetch_images` may fill in the images that a row's body links to.
    """

    takes_pixels = True

    def __init__(
        self,
        catalog: Catalog,
        fetch_images: FetchImages | None = None,
        pacing: Pacing = ROW_PACING,
    ) -> None:
        self.window = Gate(pacing.concurrency)
        self._catalog = catalog
        self._supervisor = catalog.supervisor
        self._pacer = Pacer(pacing)
        self._row_context = RowContext(
            catalog,
            _ModelLoader(catalog).choose,
            ThreadPoolExecutor(THREADS),
            UnknownFields(),
            fetch_images,
        )
        # It shrinks to as many rows as fit the memory budget together.
        self._memory_window = CongestionWindow(pacing.concurrency, pacing.concurrency)
        self._health = TargetHealth()

    async def fingerprints(self, models: Sequence[str | None]) -> list[str | None]:
        served = {model.name: model for model in self._supervisor.served_models()}

        def fingerprint_of(name: str, options: ModelOptions) -> str | None:
            if name in served:
                return served_fingerprint(served[name], wait=True)
            return fingerprint(options)

        return await catalog_fingerprints(self._catalog.config, models, fingerprint_of)

    def connect(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def answer(self, row: Row) -> RowReply:
        """A row that loses its memory or its model to other work waits, and runs again."""
        retries = Retries(self._health, OVERLOAD_BACKOFF)
        while True:
            async with self._memory_window.admit() as number:
                try:
                    body, job_id = await answer_row(self._row_context, row.url, row.body)
                    self._memory_window.grow(number, slowly=True)
                    return RowReply(200, body, job_id)
                except errors.OverloadedError as error:
                    self._memory_window.shrink(number)
                    overload = errors.Failure.of(error)
                except errors.InferryError as error:
                    if not self._supervisor.accepting:
                        raise errors.ShutdownError("the session has shut down") from None
                    return RowReply.of(error)
                except Exception as error:
                    return RowReply.of(failure_of(error).exception())
            await retries.wait(overload.message, overload.retry_after)

    async def complete(self, request: VisionRequest) -> Completion:
        return await read_stream(request, self._stream(request), self._pacer)

    async def _stream(self, request: VisionRequest) -> AsyncGenerator[Chunk, None]:
        first_model = next(iter(self._catalog.config.named))
        try:
            job = self._supervisor.submit(first_model, _generate_request(request))
        except errors.InferryError as error:
            raise SendError(SendFailure.of(error)) from None
        try:
            seen = 0
            while updates := await job.updates_after_async(seen):
                seen += len(updates)
                for update in updates:
                    yield _chunk_of(update)
        finally:
            self._supervisor.cancel(job)
        if job.failure:
            raise SendError(SendFailure.of(job.failure.exception()))
        if job.ending == "cancelled":
            raise SendError(CANCELLED)


class _ModelLoader:
    """Chooses and loads the model for each row, and remembers those that cannot be loaded."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._chosen: dict[tuple[str | None, str | None], str] = {}
        self._unloadable: dict[str, errors.Failure] = {}
        self._load_crashes: Counter[str] = Counter()
        self._hub_health = TargetHealth()
        self._lock = asyncio.Lock()  # Or a file of many names would start as many workers.

    async def choose(self, asked: str | None, purpose: str | None) -> str:
        """The name of the model that answers, once it has loaded for the first time."""
        async with self._lock:
            if (asked, purpose) not in self._chosen:  # Choosing may read the models' files.
                name = await self._catalog.choose(asked, purpose)
                await self._load(name)
                self._chosen[asked, purpose] = name
            return self._chosen[asked, purpose]

    async def _load(self, name: str) -> None:
        catalog = self._catalog
        try:
            if name not in self._unloadable and catalog.supervisor.served_model(name).info is None:
                await self._load_patiently(name)
        except PERMANENT_LOAD_ERRORS as error:
            if isinstance(error, errors.ModelNotFoundError) and name not in catalog.config.named:
                hint = f"To run another in its place, add `-m {name[:200]}=SOURCE`"
                error.args = (f"{error!s:.500}. {hint}",)
            self._unloadable[name] = errors.Failure.of(error)
        except errors.WorkerError as error:
            self._load_crashes[name] += 1
            if self._load_crashes[name] == LOAD_TRIES:
                self._unloadable[name] = errors.Failure.of(error)
            raise
        finally:
            catalog.release(name)
        if name in self._unloadable:
            raise self._unloadable[name].exception()

    async def _load_patiently(self, name: str) -> None:
        """Waits out a hub that is away for a moment, which would fail all the model's rows."""
        retries = Retries(self._hub_health, outage_backoff(DOWNLOAD_PATIENCE_SECONDS))
        while True:
            try:
                await self._catalog.load(name, background=True)
            except errors.DownloadError as error:
                if not retries.is_within(DOWNLOAD_PATIENCE_SECONDS):
                    raise
                await retries.wait(str(error))
            else:
                self._hub_health.note_answer()
                return


def _generate_request(request: VisionRequest) -> GenerateRequest:
    assert isinstance(request.image, ImageInput)
    sampling = {
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
    }
    constraints: ConstraintFields = {
        "json_schema": ("json_schema", request.json_schema),
        "regex": ("regex", request.regex),
    }
    return GenerateRequest(
        prompts=[ChatPrompt([Message("user", [request.image, request.prompt])])],
        sampling=Sampling.of(sampling),
        logprobs=0 if request.logprobs else None,
        constraint=read_constraint(constraints),
        skip_special_tokens=not request.special_tokens,
        cache_prompt=request.cache_prompt,
    )


def _chunk_of(update: Update) -> Chunk:
    scores = tuple(
        TokenScore(entry.bytes, entry.logprob or 0)
        for entry in update.logprobs
        if entry.part == "text"
    )
    return Chunk(update.text, scores, len(update.tokens), finish_reason=update.finish_reason)
