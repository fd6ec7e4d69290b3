"""A server's life: binding, serving, draining."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from inferry.api.session import Session, supervisor_of
from inferry.api.text import TextModel
from inferry.backends import prompt_store
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.server.app import make_app
from inferry.server.call import ServerContext
from inferry.server.config import Config, ServerOptions
from inferry.server.connection import Connection
from inferry.server.listener import BACKLOG, Capacity, accept_connections
from inferry.system import host

FLUSH_SECONDS = 3  # For replies to reach their clients after the drain.
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "win32":  # Another program cannot send it the other two.
    STOP_SIGNALS.append(signal.SIGBREAK)

log = logging.getLogger("inferry")


def serve(config: Config, session: Session) -> None:
    """Returns after SIGTERM or Ctrl-C, once the jobs have drained."""
    capacity = Capacity(config.limits, host.raise_open_file_limit())
    context = ServerContext.of(supervisor_of(session), config)
    context.supervisor.suggests_names = False
    app = make_app(config, context)
    prompt_store.expire_regularly()  # Also while no worker is there to do it.
    with _bind(config.server) as listener:
        if config.server.preload:
            for name in config.models:
                TextModel(context.supervisor, name).load()
        settings = uvicorn.Config(
            app,
            http=Connection.under(config.limits, capacity),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=config.limits.idle_connection_seconds,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        asyncio.run(_Server(settings, config, context, listener, capacity).serve(sockets=[]))


def _bind(options: ServerOptions) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
        exposed = not ipaddress.ip_address(address[0]).is_loopback
        if exposed and not (options.api_key or options.allow_unauthenticated):
            raise InvalidRequestError(
                f"other machines can reach {options.host}, so the server needs --api-key, "
                "or --allow-unauthenticated",
                param="host",
            )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
        # Connections inherit both: a token is sent at once, and a slow reader's progress shows.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            with contextlib.suppress(OSError):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**16)
        return listener
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            cause = "the address is already in use; choose another with --port"
        raise InferryError(f"cannot listen on {options.host}:{options.port}: {cause}") from None


class _Server(uvicorn.Server):
    """uvicorn's server, made to accept through our listener, and to drain our jobs before it stops.

    It sleeps until a signal, where uvicorn's own loop would wake ten times a second.
    """

    def __init__(
        self,
        settings: uvicorn.Config,
        config: Config,
        context: ServerContext,
        listener: socket.socket,
        capacity: Capacity,
    ) -> None:
        super().__init__(settings)
        self._listener = listener
        self._capacity = capacity
        self._context = context
        self._supervisor = context.supervisor
        self._config = config
        self._signals: asyncio.Queue[int] = asyncio.Queue()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            try:
                loop.add_signal_handler(number, self._signals.put_nowait, number)
            except NotImplementedError:  # Windows.
                signal.signal(
                    number, lambda n, _: loop.call_soon_threadsafe(self._signals.put_nowait, n)
                )
        yield

    async def main_loop(self) -> None:
        accepting = asyncio.create_task(
            accept_connections(self._listener, self._capacity, self._make_connection)
        )
        try:
            self._announce()
            await self._serve_until_drained()
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            self._listener.close()

    def _make_connection(self) -> asyncio.Protocol:
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state={}
        )

    def _announce(self) -> None:
        address, port = self._listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        log.info("serving %s at %s/v1", ", ".join(self._context.catalog.config.served), url)
        log.info("the playground is at %s/", url)

    async def _serve_until_drained(self) -> None:
        self._context.gallery.watch()  # An earlier server may have left pictures.
        self._context.batches.resume()
        await self._signals.get()
        await self._context.batches.suspend()
        seconds = self._config.server.drain
        log.info("taking no more jobs, and waiting up to %g s for the others", seconds)
        thread = ThreadPoolExecutor(1)  # The loop's own threads may all be working for those jobs.
        drained = asyncio.wrap_future(thread.submit(self._supervisor.drain, seconds))
        second_signal = asyncio.create_task(self._signals.get())
        either: list[asyncio.Future[Any]] = [drained, second_signal]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self._supervisor.drain(0)
