"""Files and batches."""

import functools
import re
from collections.abc import Sequence

from starlette.responses import FileResponse, Response

from inferry.core import checks
from inferry.protocols.base import Route
from inferry.protocols.responses import json_response
from inferry.server.batches.records import Batch, BatchBody, File
from inferry.server.batches.store import PageQuery
from inferry.server.batches.upload import receive_file
from inferry.server.call import HttpCall
from inferry.system.files import storing

CONTENT = "application/octet-stream"


async def upload(call: HttpCall) -> Response:
    """Stores a batch's input. The body is a form with `file`, and `purpose` set to `batch`."""
    file = await receive_file(call.request, call.batches.store, call.supervisor.limits)
    return json_response(file)


async def list_files(call: HttpCall) -> Response:
    """The files, newest first. The query may have `limit`, `after`, `order` and `purpose`."""
    query = call.query_params
    order = checks.one_of("order", query.get("order", "desc"), ["asc", "desc"])
    page = _page(call, 10000)._replace(newest_first=order == "desc", purpose=query.get("purpose"))
    return _list(call.batches.store.page(File, page), page)


async def retrieve_file(call: HttpCall) -> Response:
    """A file's name, size and purpose."""
    return json_response(_file(call))


async def content(call: HttpCall) -> Response:
    """A file's bytes."""
    return FileResponse(call.batches.store.path(_file(call).id), media_type=CONTENT)


async def delete_file(call: HttpCall) -> Response:
    """Deletes a file. While an unfinished batch reads it, that is a 409."""
    file_id = _file(call).id
    call.batches.store.delete_file(file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


async def create(call: HttpCall) -> Response:
    """Runs a stored file's rows, behind all other requests. It carries on after a restart."""
    return json_response(call.batches.create(await call.read(BatchBody)))


async def list_batches(call: HttpCall) -> Response:
    """The batches, newest first. The query may have `limit` and `after`."""
    page = _page(call, 20)
    stored = call.batches.store.page(Batch, page)
    return _list(list(map(call.batches.latest, stored)), page)


async def retrieve(call: HttpCall) -> Response:
    """A batch's status and counts; and once it has ended, its output and error files."""
    stored = call.batches.store.get(Batch, call.path_params["batch_id"])
    return json_response(call.batches.latest(stored))


async def cancel(call: HttpCall) -> Response:
    """Stops a batch. The rows that it has finished are in its files."""
    return json_response(call.batches.cancel(call.path_params["batch_id"]))


async def delete_batch(call: HttpCall) -> Response:
    """Forgets a batch that has ended. Its files stay until they are deleted."""
    batch_id = call.path_params["batch_id"]
    call.batches.store.delete_batch(batch_id)
    return json_response({"id": batch_id, "object": "batch", "deleted": True})


def _file(call: HttpCall) -> File:
    return call.batches.store.get(File, call.path_params["file_id"])


def _page(call: HttpCall, default_limit: int) -> PageQuery:
    query = call.query_params
    text = query.get("limit", str(default_limit))
    limit = int(text) if re.fullmatch("[0-9]{1,9}", text) else text
    return PageQuery(checks.integer("limit", limit, 1, 10000), query.get("after"))


def _list(found: Sequence[File | Batch], page: PageQuery) -> Response:
    data = found[: page.limit]
    ends = {"first_id": data[0].id if data else "", "last_id": data[-1].id if data else ""}
    return json_response(
        {"object": "list", "data": data, "has_more": len(found) > page.limit} | ends
    )


def _on_disk(route: Route[HttpCall]) -> Route[HttpCall]:
    """The same route, with a disk's errors turned into a refusal that names the state folder."""

    @functools.wraps(route.handler)
    async def handler(call: HttpCall) -> Response:
        with storing("files and batches in the state folder"):
            return await route.handler(call)

    return route._replace(handler=handler)


_ROUTES = [
    Route("POST", "/v1/files", upload),
    Route("GET", "/v1/files", list_files),
    Route("GET", "/v1/files/{file_id}", retrieve_file),
    Route("DELETE", "/v1/files/{file_id}", delete_file),
    Route("GET", "/v1/files/{file_id}/content", content, produces=(CONTENT,)),
    Route("POST", "/v1/batches", create, BatchBody),
    Route("GET", "/v1/batches", list_batches),
    Route("GET", "/v1/batches/{batch_id}", retrieve),
    Route("DELETE", "/v1/batches/{batch_id}", delete_batch),
    Route("POST", "/v1/batches/{batch_id}/cancel", cancel),
]
ROUTES = list(map(_on_disk, _ROUTES))
