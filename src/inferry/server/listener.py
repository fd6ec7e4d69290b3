"""Accepts connections, and never more than the process has files for."""

import asyncio
import logging
import socket
from collections.abc import Callable

from inferry.core.limits import Limits

BACKLOG = 2048  # Connections that wait in the kernel, where they take none of our files.
RESERVED_FILES = 256  # For workers, databases, uploads and downloads.
MOST_REFUSING = 256  # Connections past the limit, which stay open until they have had their 429.
RETRY_SECONDS = 0.1

log = logging.getLogger("inferry")


class Capacity:
    """The server's open connections, and how many more it can take."""

    def __init__(self, limits: Limits, open_files: int | None) -> None:
        """`open_files` is the process's limit on them, if it has one."""
        self.most_served = limits.connections
        self.cause = limits.describe("connections")  # Of a refusal.
        most_refusing = MOST_REFUSING
        if open_files is not None:
            sockets = open_files - min(RESERVED_FILES, open_files // 2)
            most_refusing = min(MOST_REFUSING, max(1, sockets // 8))
            if sockets - most_refusing < limits.connections:
                self.most_served = sockets - most_refusing
                self.cause = (
                    f"the limit on open files (ulimit -n) is {open_files:,}, "
                    f"which allows {self.most_served:,} connections"
                )
                log.warning("%s", self.cause)
        self.sockets = asyncio.Semaphore(self.most_served + most_refusing)
        self._served: set[asyncio.Transport] = set()
        self._idle: dict[asyncio.Transport, None] = {}  # Between requests, the longest first.

    def admit(self, transport: asyncio.Transport) -> bool:
        """Whether a new connection is served. If need be, it takes the place of an idle one."""
        if len(self._served) >= self.most_served:
            flushed = (each for each in self._idle if not each.get_write_buffer_size())
            longest_idle = next(flushed, None)
            if longest_idle is None:
                return False
            self._forget(longest_idle)
            longest_idle.close()
        self._served.add(transport)
        return True

    def is_idle(self, transport: asyncio.Transport) -> bool:
        return transport in self._idle

    def set_idle(self, transport: asyncio.Transport, idle: bool) -> None:
        self._idle.pop(transport, None)
        if idle and transport in self._served:
            self._idle[transport] = None

    def closed(self, transport: asyncio.Transport) -> None:
        self._forget(transport)
        self.sockets.release()

    def _forget(self, transport: asyncio.Transport) -> None:
        self._served.discard(transport)
        self._idle.pop(transport, None)


async def accept_connections(
    listener: socket.socket, capacity: Capacity, make_protocol: Callable[[], asyncio.Protocol]
) -> None:
    """Runs until it is cancelled. Each protocol must tell `capacity` when it has closed.

    asyncio's own server accepts all that are waiting, and logs a traceback for each that fails.
    """
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    logged: set[int | None] = set()
    opening: set[asyncio.Task[None]] = set()

    async def open_connection(client: socket.socket) -> None:
        try:
            await loop.connect_accepted_socket(make_protocol, client)
        except OSError:  # The client has left already.
            client.close()
            capacity.sockets.release()

    while True:
        await capacity.sockets.acquire()
        try:
            client, _ = await loop.sock_accept(listener)
        except OSError as error:
            capacity.sockets.release()
            if not isinstance(error, ConnectionError):
                if error.errno not in logged:
                    logged.add(error.errno)
                    log.warning("cannot accept a connection, so it waits: %s", error.strerror)
                await asyncio.sleep(RETRY_SECONDS)
            continue
        task = loop.create_task(open_connection(client))
        opening.add(task)
        task.add_done_callback(opening.discard)
