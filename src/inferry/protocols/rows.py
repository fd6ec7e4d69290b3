"""Runs a batch's row through the same route that would answer it over HTTP."""

import re
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import NamedTuple

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError, JobCancelledError
from inferry.protocols.call import Call, FetchImages
from inferry.protocols.fields import UnknownFields
from inferry.protocols.registry import RouteMatch, protocol_at, protocol_routes, routes_at
from inferry.service.budget import Reservation
from inferry.service.catalog import Catalog
from inferry.service.job_state import JobState

ChooseModel = Callable[[str | None, str | None], Awaitable[str]]  # As `Catalog.choose`.


class RowContext(NamedTuple):
    """What all the rows of a batch share."""

    catalog: Catalog
    choose_model: ChooseModel
    threads: Executor  # For large bodies and replies. Interactive requests have others.
    unknown_fields: UnknownFields
    fetch_images: FetchImages | None = None


class RowAnswer(NamedTuple):
    body: bytes  # JSON, on one line.
    job_id: str


def batch_route(url: str, param: str = "url") -> RouteMatch:
    """The route that a row names. A refusal blames the field `param`."""
    allowed = [route for route in protocol_routes() if route.in_batches]
    match = next(routes_at(url, allowed), None)
    if match is None:
        paths = [re.sub(r"{(\w+)}", lambda name: name[1].upper(), each.path) for each in allowed]
        checks.refuse(param, f"one of {', '.join(paths[:-1])} or {paths[-1]}", url)
    if match.route.check_path:
        match.route.check_path(match.path_params)
    return match


async def answer_row(context: RowContext, url: str, body: bytes) -> RowAnswer:
    """Runs the row as a background job, and gives its whole reply. Any failure is raised.

    The body must not ask for a stream.
    """
    route, path_params = batch_route(url)
    call = _RowCall(context, url, body)
    try:
        response = await call.run(route, path_params)
        return RowAnswer(bytes(response.body), call.job.id if call.job else "")
    finally:
        call.close()


class _RowCall(Call):
    allows_partial_reply = False

    def __init__(self, context: RowContext, url: str, body: bytes) -> None:
        super().__init__(
            protocol_at(url),
            context.catalog,
            Reservation(context.catalog.supervisor.budget, background=True),
            context.unknown_fields,
            context.fetch_images,
            background=True,
            threads=context.threads,
        )
        self._choose_model = context.choose_model
        self._body = body

    async def choose(self, model: str | None, purpose: str | None) -> str:
        return await self._choose_model(model, purpose)

    async def ignore_unless_model_thinks(self, job: JobState, name: str) -> None:
        """A row has no headers, so it is not worth finding out."""

    def reserve_reply(self, size: int) -> None:
        """A row's reply goes straight to a file, and refusing it would waste a finished job."""

    async def _receive(self) -> bytes:
        return self._body

    def _parse(self, data: bytes | bytearray) -> object:
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError as error:  # Its line has been parsed once, by a laxer reader.
            raise InvalidRequestError(f"the body has a number out of range: {error}") from None

    def _check_wanted(self, job: JobState) -> None:
        if job.ending == "cancelled":
            raise JobCancelledError(f"the job {job.id} was cancelled")
