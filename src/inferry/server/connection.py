"""Limits on connections, which uvicorn lacks: how many, and how long one may do nothing."""

import asyncio
import logging
import re
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from inferry.core.limits import Limits
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.registry import protocol_at
from inferry.server.listener import Capacity
from inferry.system.jsonl import encode_line

_REQUEST_PATH = re.compile(rb"\S+ ([^\s?]+)")

log = logging.getLogger("inferry")


class Connection(H11Protocol):
    """One client's connection, which is refused if there are too many, and dropped if it idles.

    A client has `client_seconds` to send its headers, and as long to take what we have sent.
    Between requests it has `idle_connection_seconds`, which uvicorn's own timer counts.
    """

    limits: ClassVar[Limits]
    capacity: ClassVar[Capacity]
    _timer: asyncio.TimerHandle | None = None
    _refused = False

    @classmethod
    def under(cls, limits: Limits, capacity: Capacity) -> type["Connection"]:
        """A subclass with these limits, since uvicorn takes a class and makes its instances."""
        return type(cls.__name__, (cls,), {"limits": limits, "capacity": capacity})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._refused = not self.capacity.admit(transport)
        self._restart_timer()

    def data_received(self, data: bytes) -> None:
        if self.capacity.is_idle(self.transport):
            self.capacity.set_idle(self.transport, False)
            self._restart_timer()
        if not self._refused:
            super().data_received(data)
        elif not self.transport.is_closing():
            self._refuse(data)

    def _refuse(self, request_start: bytes) -> None:
        """Answers 429 without parsing more of the request than the path that names its protocol."""
        found = _REQUEST_PATH.match(request_start)
        protocol = protocol_at(found[1].decode("latin-1") if found else "/")
        full = f"there are too many connections: {self.capacity.cause}"
        body = encode_line(protocol.error_body(ErrorDetails(429, "overloaded", full)))
        self.transport.write(
            b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        self.transport.close()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()  # This may begin a request that was sent ahead.
        self.capacity.set_idle(self.transport, self.cycle.response_complete)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self.capacity.closed(self.transport)
        super().connection_lost(exc)

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        seconds = 1 if self._refused else self.limits.client_seconds
        self._timer = self.loop.call_later(seconds, self._check, unsent)

    def _check(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if self.capacity.is_idle(self.transport) and not unsent:
            return
        answering = self.cycle is not None and not self.cycle.response_complete
        client_is_reading = 0 < unsent < unsent_before
        client_waits_for_us = answering and not self.flow.write_paused
        if client_is_reading or client_waits_for_us:
            self._restart_timer()
            return
        if unsent:
            log.warning(
                "dropping a client that reads nothing: %s", self.limits.describe("client_seconds")
            )
        self.transport.abort()
