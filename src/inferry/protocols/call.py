"""One request to a route, from its body to its job, whether it came over HTTP or in a batch."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Executor
from itertools import chain
from typing import Any, TypeVar

from starlette.responses import Response

from inferry.core import requests
from inferry.core.errors import ModelNotFoundError
from inferry.protocols.base import Protocol, Route
from inferry.protocols.fields import Body, BodyT, UnknownFields, header_names, read_body
from inferry.protocols.reply_store import ReplyStore
from inferry.service.budget import Reservation
from inferry.service.catalog import Catalog
from inferry.service.job_state import JobState
from inferry.system.concurrency import THREAD_FROM_BYTES

T = TypeVar("T")
FetchImages = Callable[[Body, Reservation], Awaitable[None]]  # Fills in a body's `image_links`.


class Call(ABC):
    """One request, as a route's handler sees it: it reads the body, submits a job and waits.

    The server has a subclass for HTTP, and `rows.py` one for batch rows. Whoever makes a call
    must `close` it once the reply has been delivered.
    """

    # Whether a generation that is cancelled, or fails midway, answers with what it has so far.
    allows_partial_reply = True

    def __init__(
        self,
        protocol: Protocol,
        catalog: Catalog,
        reservation: Reservation,
        unknown_fields: UnknownFields,
        fetch_images: FetchImages | None,
        *,
        background: bool,
        threads: Executor | None = None,
    ) -> None:
        self.protocol = protocol
        self.catalog = catalog
        self.supervisor = catalog.supervisor
        self.reservation = reservation  # Its share of the memory budget, until it is closed.
        self.path_params: Mapping[str, str] = {}
        self.query_params: Mapping[str, str] = {}
        self.job: JobState | None = None
        self.reply_store: ReplyStore | None = None  # None where nothing is stored.
        self.stores_reply = False  # Whether the route will store its reply, under its job's id.
        # Whether `compute` leaves the event loop: for a large body, or a route that uses the disk.
        self.uses_threads = False
        self._ignored: list[str] = []
        self._unknown_fields = unknown_fields
        self._fetch_images = fetch_images
        self._background = background
        self._threads = threads
        self._chosen_model: str | None = None
        self._closed = False

    async def run(self, route: Route[Any], path_params: Mapping[str, str]) -> Response:
        """Runs the route on this call's body, and gives the reply. A refusal is raised."""
        self.path_params = path_params
        if route.check_path:
            route.check_path(path_params)
        return await route.handler(self)

    @abstractmethod
    async def _receive(self) -> bytes | bytearray:
        """The body's bytes."""

    @abstractmethod
    def _parse(self, data: bytes | bytearray) -> object:
        """The JSON value in those bytes."""

    async def read(self, kind: type[BodyT]) -> BodyT:
        """The body as a record, with its linked images fetched where that is allowed."""
        data = await self._receive()
        self.uses_threads = len(data) >= THREAD_FROM_BYTES
        rules = self.protocol.field_rules
        body, unknown = await self.compute(lambda: read_body(self._parse(data), kind, rules))
        self._unknown_fields.note(unknown)
        self.ignore(await self.compute(body.ignored_hints))
        self.ignore(unknown)
        if self._fetch_images:
            links = await self.compute(body.image_links)
            if links:
                self.uses_threads = True
                await self._fetch_images(body, self.reservation)
        return body

    def ignore(self, names: Iterable[str]) -> None:
        """Has the client told that these fields were accepted, and changed nothing."""
        self._ignored = header_names(chain(self._ignored, names))

    async def ignore_unless_model_thinks(self, job: JobState, name: str) -> None:
        """Names a field that asked for thinking, if the job's model has none."""
        await job.wait_async(lambda: job.output.accepted)  # By then, its files have downloaded.
        if job.output.accepted:
            (preview,) = await self.catalog.previews.of([self.supervisor.served_model(job.model)])
            if not preview.thinks:
                self.ignore([name])

    @property
    def ignored_fields(self) -> list[str]:
        """What the worker did not enforce, and then what the route ignored."""
        unenforced = self.job.output.unenforced if self.job else []
        return header_names([*unenforced, *self._ignored])

    async def compute(self, work: Callable[[], T], size: int = 0) -> T:
        """Does the work, in a thread if it may be slow or `size` is large, so others are served."""
        if self.uses_threads or size >= THREAD_FROM_BYTES:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        return work()

    async def choose(self, model: str | None, purpose: str | None) -> str:
        """The served model's name. With none given, the first model that is for this purpose."""
        self._chosen_model = await self.catalog.choose(model, purpose)
        return self._chosen_model

    async def _choose_for(self, model: str | None, request: requests.Request) -> str:
        try:
            return await self.choose(model, requests.purpose_of(request))
        except ModelNotFoundError:
            if model or not requests.has_images_only_in_results(request):
                raise
            return await self.choose(None, "text")

    async def submit(
        self, model: str | None, request: requests.Request, id_prefix: str = "job"
    ) -> JobState:
        """Makes the call's one job, which is cancelled if it outlasts the call."""
        name = await self._choose_for(model, request)
        job_id = self._new_job_id(id_prefix)

        def submit() -> JobState:
            self.job = self.supervisor.submit(
                name, request, job_id, self.reservation, background=self._background
            )
            if self._closed:  # This thread has outlived the call.
                self.supervisor.cancel(self.job)
            return self.job

        return await self.compute(submit)

    def _new_job_id(self, prefix: str) -> str:
        return f"{prefix}-{secrets.token_hex(12)}"

    async def wait(self, job: JobState, ready: Callable[[], object] = lambda: False) -> None:
        """Waits for the job's ending or for `ready`, and raises if the job has failed by then."""
        await job.wait_async(ready)
        self._check_wanted(job)
        if not ready():
            job.raise_failure()

    @abstractmethod
    def _check_wanted(self, job: JobState) -> None:
        """Raises if no reply should be written for this job."""

    def reserve_reply(self, size: int) -> None:
        """Counts a large reply in the memory budget, before it is written."""
        self.reservation.grow(size, "the reply")

    async def ask(self, model: str | None, question: requests.Question, kind: type[T]) -> T:
        """Submits a request that computes nothing, such as to tokenize, and gives its answer."""
        job = await self.submit(model, question)
        await self.wait(job)
        return job.answer_as(kind)

    def close(self) -> None:
        self._closed = True
        if self.job:
            self.supervisor.cancel(self.job)
        if self._chosen_model:
            self.catalog.release(self._chosen_model)
        self.reservation.release()
