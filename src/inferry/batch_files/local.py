"""Rows for this process's own workers."""

import asyncio
import contextlib
import json
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from inferry.batch.pacing import Window
from inferry.batch_files.records import Reply, Row
from inferry.core import errors
from inferry.core.limits import FULL_WINDOW
from inferry.core.reports import failure_of
from inferry.core.requests import purpose_of
from inferry.protocols.openai.bodies import ModelBody
from inferry.protocols.openai.fields import UnknownFields, read_body
from inferry.protocols.openai.operations import Operation, route_at
from inferry.service.budget import Reservation
from inferry.service.catalog import Catalog, CatalogConfig
from inferry.system.concurrency import THREAD_FROM_BYTES
from inferry.system.jsonl import encode_line

T = TypeVar("T")

THREADS = 4
LOAD_TRIES = 3  # For a worker that dies as it loads.
# A model that failed to load for one of these would fail for every row.
LASTING = (
    errors.ModelNotFoundError,
    errors.DownloadError,
    errors.CheckpointError,
    errors.UnsupportedModelError,
    errors.InvalidRequestError,
    errors.MemoryBudgetError,
)


def identity(offer: CatalogConfig, name: str | None) -> str:
    """What shapes a model's results. Only set options count, so that a new one changes nothing."""
    described = []
    for options in (
        [offer.options_for(name)] if name else map(offer.named.get, offer.defaults or offer.named)
    ):
        if options:
            given = msgspec.structs.asdict(options.defaults) | {
                each: getattr(options, each) or None
                for each in ("source", "quant", "truncate", "onnx_file")
            }
            described.append({key: value for key, value in given.items() if value is not None})
    return json.dumps(described, sort_keys=True)


class LocalTarget:
    """Its jobs give way to interactive ones. `fetch` may fill in a body's linked images."""

    window = FULL_WINDOW

    def __init__(
        self, catalog: Catalog, fetch: Callable[[Any, Reservation], None] | None = None
    ) -> None:
        self._catalog, self._supervisor, self._fetch = catalog, catalog.supervisor, fetch
        self._unknown = UnknownFields()
        self._chosen: dict[tuple[str | None, str | None], str] = {}
        self._unloadable: dict[str, errors.Failure] = {}
        self._load_crashes: Counter[str] = Counter()
        self._loading = asyncio.Lock()  # Or a file of many names would start as many workers.
        self._fitting = Window(self.window, self.window)  # In the memory budget.
        self._threads = ThreadPoolExecutor(THREADS)  # Interactive requests have the loop's own.

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        yield

    async def answer(self, row: Row) -> Reply:
        while True:
            async with self._fitting.place() as number:
                reservation = Reservation(self._supervisor.budget, background=True)
                try:
                    reply = await self._run(row, reservation)
                    self._fitting.grow(number, slowly=True)
                    return reply
                except errors.OverloadedError as error:
                    self._fitting.shrink(number)
                    wait = error.retry_after or 1
                except errors.InferryError as error:
                    if not self._supervisor.accepting:
                        raise errors.ShutdownError("the session has shut down") from None
                    route_at(row.url).reword(error)
                    return Reply.of(error)
                except Exception as error:
                    return Reply.of(failure_of(error).exception())
                finally:
                    reservation.release()
            await asyncio.sleep(wait)

    async def _run(self, row: Row, reservation: Reservation) -> Reply:
        large = len(row.body) >= THREAD_FROM_BYTES or self._fetch is not None

        async def compute(work: Callable[[], T], large: bool) -> T:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, work) if large else work()

        body, operation = await compute(lambda: self._translate(row, reservation), large)
        asked = (body.model, purpose_of(operation.request))
        async with self._loading:
            if (name := self._chosen.get(asked)) is None:  # Choosing may read the models' files.
                name = self._chosen[asked] = await self._loaded(*asked)
        job_id = f"{operation.id_prefix}-{secrets.token_hex(12)}"
        job = self._supervisor.submit(name, operation.request, job_id, reservation, background=True)
        try:
            await job.wait_async()
        finally:
            self._supervisor.cancel(job)
        if job.ending == "cancelled":  # A part of a reply is no result.
            raise errors.JobCancelledError(f"the job {job_id} was cancelled")
        job.raise_failure()
        large = reservation.size >= THREAD_FROM_BYTES
        return Reply(200, await compute(lambda: encode_line(operation.reply(job)), large), job_id)

    def _translate(self, row: Row, reservation: Reservation) -> tuple[ModelBody, Operation]:
        route = route_at(row.url)
        try:
            fields = msgspec.json.decode(row.body)
        except msgspec.DecodeError as error:
            raise errors.InvalidRequestError(
                f"the body has a number out of range: {error}"
            ) from None
        body, unknown = read_body(fields, route.body)
        self._unknown.note(unknown)
        if self._fetch:
            self._fetch(body, reservation)
        return body, route.translate(body)

    async def _loaded(self, asked: str | None, purpose: str | None) -> str:
        """The name of the model that answers, once it has loaded for the first time."""
        name = await self._catalog.choose(asked, purpose)
        try:
            if name not in self._unloadable and self._supervisor.slot(name).info is None:
                await self._catalog.load(name, background=True)
        except LASTING as error:
            if (
                isinstance(error, errors.ModelNotFoundError)
                and name not in self._catalog.offer.named
            ):
                error.args = (
                    f"{error!s:.500}. To run another in its place, add `-m {name[:200]}=SOURCE`",
                )
            self._unloadable[name] = errors.Failure.of(error)
        except errors.WorkerError as error:
            self._load_crashes[name] += 1
            if self._load_crashes[name] == LOAD_TRIES:
                self._unloadable[name] = errors.Failure.of(error)
            raise
        finally:
            self._catalog.release(name)
        if name in self._unloadable:
            raise self._unloadable[name].exception()
        return name
