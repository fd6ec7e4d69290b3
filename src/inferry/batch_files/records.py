"""The lines of the two files: a row of the input, and a record of the output.

An output file is all the state that a run has. A record's `id` holds the format's version and a
stamp of its row and its model, by which a later run knows what is done:

- `batch_req_v1_HASH` has the row with its model's identity;
- `batch_req_v2_HASH_HASH` adds the row with its model's fingerprint, where that was known.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.fields import Json
from inferry.protocols.rows import batch_route
from inferry.system.jsonl import Line, encode_line, read_lines
from inferry.targets.identity import Stamp
from inferry.targets.records import RowReply

READ_VERSIONS = (1, 2)
ID_PREFIX = "batch_req_v"
_ID = re.compile(ID_PREFIX + r"([0-9]{1,6})_\w+")
_UNLIMITED = Limits(body_bytes=2**62, body_values=2**62, json_depth=2**62)


class _RowFields(msgspec.Struct):
    body: Json
    url: str | None = None
    method: str | None = None


def custom_id_of(line: Line) -> str | int | None:
    """Text, or a whole number as spreadsheets and pandas write one. None if it is neither."""
    if not isinstance(line.value, dict):
        return None
    custom_id = checks.whole(line.value.get("custom_id"))
    is_valid = type(custom_id) in (str, int) and custom_id != ""
    return custom_id if is_valid else None


def route_of(url: str) -> str:
    """The route in its usual spelling. Azure's files leave the version out."""
    path = url.strip().strip("/").lower().removeprefix("v1/")
    return "/v1/rerank" if path == "v2/rerank" else f"/v1/{path}"  # That is Cohere's spelling.


def read_row(line: Line, endpoint: str | None) -> tuple[str, Json]:
    """A row's route and its body. With an `endpoint`, no other route is allowed."""
    if line.error:
        raise line.error
    if custom_id_of(line) is None:
        raise InvalidRequestError(f'line {line.number} is no object with a "custom_id"')
    try:
        fields = checks.record("", line.value, _RowFields)
        checks.one_of("method", (fields.method or "POST").strip().upper(), ["POST"])
        url = route_of(fields.url) if fields.url else endpoint or ""
        if endpoint:
            checks.one_of("url", url, [endpoint])
        batch_route(url)  # It refuses a route that a batch cannot use.
        if fields.body.get("stream"):
            checks.refuse("stream", "false in a batch", fields.body["stream"])
    except InvalidRequestError as error:
        raise InvalidRequestError(f"line {line.number}: {error}", param=error.param) from None
    return url, fields.body


def record_id(stamp: Stamp) -> str:
    if stamp.by_weights:
        return f"{ID_PREFIX}2_{stamp.by_identity}_{stamp.by_weights}"
    return f"{ID_PREFIX}1_{stamp.by_identity}"


def stamp_in(own_id: str) -> Stamp:
    """The reverse of `record_id`."""
    _, _, hashes = own_id.removeprefix(ID_PREFIX).partition("_")
    by_identity, _, by_weights = hashes.partition("_")
    return Stamp(by_identity, by_weights or None)


def hash_texts(*texts: str) -> str:
    """The hash of the JSON list that has these JSON texts as its items."""
    return hashlib.sha256(f"[{', '.join(texts)}]".encode()).hexdigest()[:32]


def canonical_json(value: object) -> str:
    """Text that stays the same for a part of a row, however its file was saved.

    So the order of keys does not count, and 3.0 is 3. The exception is the order of a schema's
    properties, which shapes the reply.
    """

    def keep_order(fields: Json) -> Json:
        properties = fields.get("properties")
        if isinstance(properties, dict):
            return fields | {"properties": list(properties.items())}
        return fields

    plain = json.loads(
        json.dumps(value),
        object_hook=keep_order,
        parse_float=lambda text: checks.whole(float(text)),
    )
    return json.dumps(plain, sort_keys=True)


def encode_record(own_id: str, custom_id: object, line: int, reply: RowReply) -> bytes:
    response = {
        "status_code": reply.status,
        "request_id": reply.request_id,
        "body": msgspec.Raw(reply.body),
    }
    error = None
    if reply.code:
        error = {"code": reply.code, "message": reply.message, "line": line}
    record = {"id": own_id, "custom_id": custom_id, "response": response, "error": error}
    return encode_line(record) + b"\n"


def read_records(stream: BinaryIO, name: str) -> Iterator[dict[str, Any] | None]:
    """The records of an output file, with None for a line that a kill or a power cut has torn.

    Any other line that is no record is refused, since the file is then not ours to rewrite.
    """
    for line in read_lines(stream, _UNLIMITED):
        if _is_torn(line):
            yield None
            continue
        found = isinstance(line.value, dict) and _ID.fullmatch(str(line.value.get("id")))
        if not found:
            raise InvalidRequestError(
                f"{name} exists, and its line {line.number} is no record of a batch; "
                "remove the file, or choose another",
                param="output",
            )
        version = found[1]
        if int(version) not in READ_VERSIONS:
            raise InvalidRequestError(
                f"{name} has the version {version}, and this release reads 1 and 2"
            )
        yield line.value


def _is_torn(line: Line) -> bool:
    """Whether it is no JSON, and begins as a record does. A power cut may leave zeros in it."""
    opening = '{"id":"' + ID_PREFIX
    text = line.text.partition("\0")[0]
    return bool(line.error) and (text.startswith(opening) or opening.startswith(text))
