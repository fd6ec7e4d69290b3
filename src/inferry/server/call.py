"""One HTTP request, from its body to its job and its log line."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from inferry.core import requests
from inferry.core.errors import BusyError, JobCancelledError
from inferry.core.status import JobStatus
from inferry.protocols.openai.fields import BACKGROUND_HEADER, Body, UnknownFields, read_body
from inferry.server.batches.queue import Batches
from inferry.server.body import parse_json, read_bytes
from inferry.server.config import Config
from inferry.server.fetch import fill_linked_images, has_parts
from inferry.server.gallery import Gallery
from inferry.service.budget import Reservation
from inferry.service.catalog import Catalog
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor, check_job_id
from inferry.system import host
from inferry.system.concurrency import THREAD_FROM_BYTES

T = TypeVar("T")

UNKNOWN_FIELDS_HEADER = "X-Inferry-Ignored-Fields"

log = logging.getLogger("inferry")


class CompositeJob(NamedTuple):
    """A request that makes many jobs, and is listed and cancelled as one more."""

    task: asyncio.Task[Response]
    call: "Call"
    status: JobStatus


@dataclass
class ServerContext:
    """What all of a server's calls share."""

    supervisor: Supervisor
    catalog: Catalog
    image_hosts: list[str]
    gallery: Gallery
    batches: Batches
    errands: dict[str, "CompositeJob"] = field(default_factory=dict)
    unknown_fields: UnknownFields = field(default_factory=UnknownFields)

    @classmethod
    def of(cls, supervisor: Supervisor, config: Config) -> "ServerContext":
        catalog, hosts = Catalog(supervisor, config.offer), config.server.allow_image_hosts
        batches = Batches(Path(config.server.state_dir or host.state_folder()), catalog, hosts)
        return cls(supervisor, catalog, hosts, Gallery(config.limits), batches)


class Call:
    def __init__(self, request: Request, backing: ServerContext) -> None:
        self.request = request
        self.supervisor, self.catalog = backing.supervisor, backing.catalog
        self.gallery, self.batches = backing.gallery, backing.batches
        self.reservation = Reservation(self.supervisor.budget)
        self.headers: dict[str, str] = {}  # For the response, whatever it turns out to be.
        self.ticket: JobState | None = None
        self.status: int | None = None
        self.client_left = False
        self.errands, self._image_hosts = backing.errands, backing.image_hosts
        self._unknown_fields = backing.unknown_fields
        self._large = False
        self._model: str | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    async def read(self, kind: type[Body]) -> Body:
        data = await read_bytes(self.request, self.supervisor.limits, self.reservation)
        self._large = len(data) >= THREAD_FROM_BYTES
        body, unknown = await self.compute(lambda: read_body(parse_json(data), kind))
        if names := self._unknown_fields.note(unknown):
            self.headers[UNKNOWN_FIELDS_HEADER] = ", ".join(names)
        if self._image_hosts and has_parts(body):
            hosts, limits = self._image_hosts, self.supervisor.limits
            await asyncio.to_thread(fill_linked_images, hosts, limits, body, self.reservation)
            self._large = True
        return body

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work) if self._large else work()

    async def choose(self, model: str | None, purpose: str | None) -> str:
        """With no name, the first model that is for this purpose."""
        self._model = await self.catalog.choose(model, purpose)
        return self._model

    async def submit(self, model: str | None, request: requests.Request, prefix: str) -> JobState:
        """From now on, a client that leaves cancels the job."""
        name, job_id = await self.choose(model, requests.purpose_of(request)), self._job_id(prefix)
        background = self.request.headers.get(BACKGROUND_HEADER, "").lower() == "true"
        self.ticket = ticket = await self.compute(
            lambda: self.supervisor.submit(
                name, request, job_id, self.reservation, background=background
            )
        )
        self._watch(lambda: self.supervisor.cancel(ticket))
        return ticket

    async def run_as_job(self, work: Coroutine[Any, Any, Response], prefix: str) -> Response:
        task = asyncio.create_task(work)
        try:
            job_id = self._job_id(prefix)
            status = JobStatus(
                id=job_id,
                model=self._model or "",
                state="reading",
                created=int(time.time()),
                seconds=0,
                prompt_tokens=0,
                completion_tokens=0,
            )
            self.errands[job_id] = CompositeJob(task, self, status)
            task.add_done_callback(lambda _: self.errands.pop(job_id))
            self._watch(task.cancel)
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise (
                ClientDisconnect
                if self.client_left
                else JobCancelledError(f"the job {job_id} was cancelled")
            )
        return task.result()

    def _job_id(self, prefix: str) -> str:
        job_id = self.request.headers.get("x-request-id") or f"{prefix}-{secrets.token_hex(12)}"
        self.headers["X-Request-Id"] = check_job_id(job_id)
        if job_id in self.errands:
            raise BusyError(f"an unfinished job has the id {job_id} already")
        return job_id

    async def wait(self, ticket: JobState, ready: Callable[[], object] = lambda: False) -> None:
        """Waits for the job's ending or for `ready`, and raises if the job has failed by then."""
        await ticket.wait_async(ready)
        if self.client_left:
            raise ClientDisconnect
        if not ready():
            ticket.raise_failure()

    async def ask(self, model: str | None, question: requests.Question, kind: type[T]) -> T:
        ticket = await self.submit(model, question, "job")
        await self.wait(ticket)
        return ticket.answer_as(kind)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self.ticket:
            self.supervisor.cancel(self.ticket)
        if self._model:
            self.catalog.release(self._model)
        self.reservation.release()
        log.info("%s", self._log_line())

    def _watch(self, cancel: Callable[[], bool]) -> None:
        """`cancel` returns whether there was still something to cancel."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            self.client_left = cancel()

        self._watcher = asyncio.create_task(watch())

    def _log_line(self) -> str:
        path = ascii(self.request.scope["path"][:200])[1:-1]
        line = f"{self.request.method} {path} {self.status or '-'} {self.seconds:.3f}s"
        if ticket := self.ticket:
            output = ticket.output
            line += f" id={ticket.id} model={ticket.model} job={ticket.ending}"
            line += f" error={ticket.failure.code}" if ticket.failure else ""
            if ticket.computes:
                line += f" prompt={output.prompt_tokens} cached={output.cached_tokens}"
                line += f" completion={output.completion_tokens}"
        return line + " client=left" * self.client_left
