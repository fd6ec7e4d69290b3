"""A multipart form with one file, which goes to disk as it arrives."""

import asyncio
import os
import re
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.server.batches.records import Expiry, File
from inferry.server.batches.store import Store, new_file_id
from inferry.server.body import check_size, pieces_of

FORM_BYTES = 2**16  # All but the file itself.
EXPIRY_FIELD = re.compile(r"expires_after[\[.](\w+)\]?")


class _Form:
    """A form as it is parsed: the file goes to disk, and the other fields are kept."""

    def __init__(self, boundary: bytes, file: BinaryIO) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None
        self.size = 0
        self.whole = False  # Whether its last boundary has come.
        self._file = file
        self._headers = b""  # These two are the current part's.
        self._name = ""
        self._other_bytes = 0
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_header,
                "on_header_value": self._add_header,
                "on_header_end": lambda: self._add_header(b"\n", 0, 1),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add_data,
                "on_end": lambda: setattr(self, "whole", True),
            },
        )

    def _spend(self, data: bytes) -> bytes:
        """Counts bytes that are not the file's toward their limit."""
        self._other_bytes += len(data)
        if self._other_bytes > FORM_BYTES:
            raise InvalidRequestError("the form's other fields are too long; name the file `file`")
        return data

    def _add_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += self._spend(data[start:end])

    def _begin_part(self) -> None:
        found = re.search(rb"(?im)^content-disposition(.*)", self._headers)
        options = parse_options_header(found[1] if found else b"")[1]
        self._headers = b""
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name == "file":
            if self.filename is not None:
                raise InvalidRequestError("the form has two files", param="file")
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")[:255]

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.size += self._file.write(data[start:end])
        else:
            piece = self._spend(data[start:end])
            self.fields[self._name] = self.fields.get(self._name, b"") + piece


async def receive_file(request: Request, store: Store, limits: Limits) -> File:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequestError("the body must be multipart/form-data, with `file` and `purpose`")
    store.check_room(1)
    file_id = new_file_id()
    path = store.path(file_id)
    try:
        with path.open("xb") as stream:
            form = _Form(options[b"boundary"], stream)
            async for piece in pieces_of(request, limits, "file_bytes", FORM_BYTES):
                await asyncio.to_thread(form.parser.write, piece)
                check_size(limits, "file_bytes", form.size)
                store.claim(file_id, form.size)
            stream.flush()
            await asyncio.to_thread(os.fsync, stream.fileno())
        file = _describe(form, file_id)
        store.add_file(file)
    except BaseException as error:
        path.unlink(missing_ok=True)
        if isinstance(error, FormParserError):
            raise InvalidRequestError(f"the body is not a valid form: {error}") from None
        raise
    finally:
        store.release(file_id)
    return file


def _describe(form: _Form, file_id: str) -> File:
    if not form.whole:
        raise InvalidRequestError("the form ends before its last boundary")
    if form.filename is None:
        raise InvalidRequestError("the form has no `file`", param="file")
    fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
    checks.one_of("purpose", fields.get("purpose"), ["batch"])
    expiry = {}
    for name, value in fields.items():
        if found := EXPIRY_FIELD.fullmatch(name):
            expiry[found[1]] = int(value) if re.fullmatch("[0-9]{1,18}", value) else value
    lifetime = checks.record("expires_after", expiry, Expiry).seconds if expiry else None
    return File.new(file_id, form.size, form.filename, "batch", lifetime)
