"""One HTTP request, from its body to its job and its log line."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from inferry.core import requests
from inferry.core.errors import Failure
from inferry.protocols.call import Call, FetchImages
from inferry.protocols.fields import BACKGROUND_HEADER, UnknownFields
from inferry.protocols.registry import protocol_at
from inferry.protocols.reply_store import ReplyStore, key_of
from inferry.server.batches.queue import Batches
from inferry.server.body import parse_json, read_bytes
from inferry.server.config import Config
from inferry.server.fetch import ImageFetcher
from inferry.server.gallery import Gallery
from inferry.server.job_ids import JobIds
from inferry.service.budget import Reservation
from inferry.service.catalog import Catalog
from inferry.service.job_state import JobState, parent_job
from inferry.service.supervisor import Supervisor
from inferry.system import host

IGNORED_FIELDS_HEADER = "X-Inferry-Ignored-Fields"

T = TypeVar("T")

log = logging.getLogger("inferry")


@dataclass
class ServerContext:
    """What all of a server's calls share."""

    supervisor: Supervisor
    catalog: Catalog
    fetch_images: FetchImages | None  # None where no host is allowed.
    gallery: Gallery
    batches: Batches
    reply_store: ReplyStore | None  # None where storing is turned off.
    unknown_fields: UnknownFields = field(default_factory=UnknownFields)
    job_ids: JobIds = field(default_factory=JobIds)
    # For large bodies and stored replies. Pages, uploads and pictures may fill the loop's own.
    threads: Executor = field(default_factory=partial(ThreadPoolExecutor, 4, "inferry-bodies"))

    @classmethod
    def of(cls, supervisor: Supervisor, config: Config) -> "ServerContext":
        catalog = Catalog(supervisor, config.catalog)
        hosts = config.server.allow_image_hosts
        fetch_images = ImageFetcher(hosts, supervisor.limits).fill if hosts else None
        state_folder = Path(config.server.state_dir or host.state_folder())
        batches = Batches(state_folder, catalog, fetch_images)
        reply_store = ReplyStore(state_folder / "responses", config.limits)
        reply_store.watch()  # Even where storing is off, what was stored before must expire.
        usable_store = reply_store if config.server.store_responses else None
        return cls(supervisor, catalog, fetch_images, Gallery(config.limits), batches, usable_store)


class HttpCall(Call):
    """A call that came over HTTP. Its job is cancelled if the client leaves."""

    def __init__(self, request: Request, context: ServerContext) -> None:
        super().__init__(
            protocol_at(request.scope["path"]),
            context.catalog,
            Reservation(context.supervisor.budget),
            context.unknown_fields,
            context.fetch_images,
            background=request.headers.get(BACKGROUND_HEADER, "").lower() == "true",
            threads=context.threads,
        )
        self.request = request
        self.query_params = request.query_params
        self.gallery = context.gallery
        self.batches = context.batches
        self.job_ids = context.job_ids
        self.reply_store = context.reply_store
        self.route_path = "other"  # The route's template, once one has been found.
        self.status: int | None = None  # The response's, once it has been sent.
        self.client_left = False
        self.log_level = logging.INFO
        self._job_id: str | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def response_headers(self) -> dict[str, str]:
        """What to add to the response, whether it is a reply or an error."""
        headers = {}
        if ignored := self.ignored_fields:
            headers[IGNORED_FIELDS_HEADER] = ", ".join(ignored)
        if self._job_id:
            headers["X-Request-Id"] = self._job_id
        return headers | {"X-Content-Type-Options": "nosniff"}

    async def _receive(self) -> bytearray:
        return await read_bytes(self.request, self.supervisor.limits, self.reservation)

    def _parse(self, data: bytes | bytearray) -> object:
        return parse_json(data)

    async def submit(
        self, model: str | None, request: requests.Request, id_prefix: str = "job"
    ) -> JobState:
        job = await super().submit(model, request, id_prefix)
        self._cancel_if_client_leaves(job)
        return job

    async def run_composite(
        self, model: str, work: Callable[[JobState], Awaitable[T]], id_prefix: str
    ) -> T:
        """Runs work that submits jobs of its own as this call's one job, and stops if that ends."""
        job = self.job = self.supervisor.begin_composite(model, self._new_job_id(id_prefix))
        self._cancel_if_client_leaves(job)

        async def work_for_the_job() -> T:
            parent_job.set(job.id)
            return await work(job)

        working = asyncio.create_task(work_for_the_job())

        async def stop_with_the_job() -> None:
            await job.wait_async()
            working.cancel()

        stopper = asyncio.create_task(stop_with_the_job())
        try:
            await asyncio.wait([working])
        finally:
            stopper.cancel()
            working.cancel()
        error = None if working.cancelled() else working.exception()
        if not self.supervisor.finish(job, Failure.of(error) if error else None):
            await self.wait(job)  # Something else has ended the job, and this raises the cause.
        return working.result()

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs work beside the reply, for no longer than the call lasts."""
        self._tasks.append(asyncio.create_task(work))

    def _new_job_id(self, prefix: str) -> str:
        requested = self.request.headers.get("x-request-id") or super()._new_job_id(prefix)
        self._job_id = self.job_ids.claim(requested, self._id_is_taken)
        return self._job_id

    def _id_is_taken(self, job_id: str) -> bool:
        """A reply that will be stored must not take the place of another."""
        store = self.reply_store
        return bool(self.stores_reply and store and store.has(key_of(job_id)))

    def _check_wanted(self, job: JobState) -> None:
        if self.client_left:
            raise ClientDisconnect

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        super().close()
        if self._job_id:
            self.job_ids.release(self._job_id)
        log.log(self.log_level, "%s", self._log_line())

    def _cancel_if_client_leaves(self, job: JobState) -> None:
        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            self.client_left = self.supervisor.cancel(job)

        self.start_task(watch())

    def _log_line(self) -> str:
        path = ascii(self.request.scope["path"][:200])[1:-1]
        line = f"{self.request.method} {path} {self.status or '-'} {self.seconds:.3f}s"
        if job := self.job:
            line += f" id={job.id} model={job.model} job={job.ending}"
            if job.failure:
                line += f" error={job.failure.code}"
            if job.computes:
                line += f" prompt={job.output.prompt_tokens} cached={job.output.cached_tokens}"
                line += f" completion={job.output.completion_tokens}"
        if self.client_left:
            line += " client=left"
        return line
