"""A row, its reply, and the line that records both.

An output file is all the state that a run has. A record's `id` holds the format's version and a
hash of its row, by which a later run knows what is done.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec

from inferry.core import checks
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.openai.errors import describe_error
from inferry.protocols.openai.messages import Json
from inferry.protocols.openai.operations import route_at
from inferry.system.jsonl import Line, encode_line, read_lines

FORMAT_VERSION = 1
ID_PREFIX = "batch_req_v"
_ID = re.compile(ID_PREFIX + r"([0-9]{1,6})_\w+")
_UNLIMITED = Limits(body_bytes=2**62, body_values=2**62, json_depth=2**62)


class Row(NamedTuple):
    url: str
    body: bytes  # JSON.


class Reply(NamedTuple):
    status: int
    body: bytes  # JSON, on one line.
    request_id: str = ""
    code: str | None = None  # These two are an error's.
    message: str | None = None

    @classmethod
    def of(cls, error: InferryError, request_id: str = "") -> "Reply":
        status, body = describe_error(error)
        return cls(status, encode_line(body), request_id, error.code, body["error"]["message"])


class _Fields(msgspec.Struct):
    body: Json
    url: str | None = None
    method: str | None = None


def custom_id_of(line: Line) -> str | int | None:
    """Spreadsheets and pandas write whole numbers."""
    found = line.value.get("custom_id") if isinstance(line.value, dict) else None
    found = checks.whole(found)
    return found if type(found) in (str, int) and found != "" else None


def route_of(url: str) -> str:
    """Azure's files leave the version out."""
    return "/v1/" + url.strip().strip("/").lower().removeprefix("v1/")


def read_row(line: Line, endpoint: str | None) -> tuple[str, Json]:
    """Its route and its body. With an `endpoint`, no other route is allowed."""
    if line.error:
        raise line.error
    if custom_id_of(line) is None:
        raise InvalidRequestError(f'line {line.number} is no object with a "custom_id"')
    try:
        fields = checks.record("", line.value, _Fields)
        checks.one_of("method", (fields.method or "POST").strip().upper(), ["POST"])
        url = route_of(fields.url) if fields.url else endpoint or ""
        route_at(checks.one_of("url", url, [endpoint]) if endpoint else url)
        if fields.body.get("stream"):
            checks.refuse("stream", "false in a batch", fields.body["stream"])
    except InvalidRequestError as error:
        raise InvalidRequestError(f"line {line.number}: {error}", param=error.param) from None
    return url, fields.body


def record_id(*parts: object) -> str:
    """The same for a row however its file was saved. Only a schema's order shapes a reply."""

    def keep_order(fields: Json) -> Json:
        order = fields.get("properties")
        return fields | {"properties": list(order.items())} if isinstance(order, dict) else fields

    plain = json.loads(
        json.dumps(parts),
        object_hook=keep_order,
        parse_float=lambda text: checks.whole(float(text)),
    )
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode())
    return f"{ID_PREFIX}{FORMAT_VERSION}_{digest.hexdigest()[:32]}"


def encode_record(own_id: str, custom_id: object, line: int, reply: Reply) -> bytes:
    response = {
        "status_code": reply.status,
        "request_id": reply.request_id,
        "body": msgspec.Raw(reply.body),
    }
    error = reply.code and {"code": reply.code, "message": reply.message, "line": line}
    record = {"id": own_id, "custom_id": custom_id, "response": response, "error": error}
    return encode_line(record) + b"\n"


def read_records(stream: BinaryIO, name: str) -> Iterator[dict[str, Any] | None]:
    """None stands for a line that a kill or a power cut has torn. Other lines are refused."""
    start = '{"id":"' + ID_PREFIX
    for line in read_lines(stream, _UNLIMITED):
        text = line.text.partition("\0")[0]
        if line.error and text[: len(start)] == start[: len(text)]:
            yield None
            continue
        found = isinstance(line.value, dict) and _ID.fullmatch(str(line.value.get("id")))
        if not found:
            raise InvalidRequestError(
                f"{name} exists, and its line {line.number} is no record of a batch; "
                "remove the file, or choose another",
                param="output",
            )
        if int(found[1]) != FORMAT_VERSION:
            raise InvalidRequestError(
                f"{name} has the version {found[1]}, and this release reads {FORMAT_VERSION}"
            )
        yield line.value
