"""This process's place in a Ray cluster: its own, or one that it joins."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import logging
import os
import secrets
import socket
import threading
import urllib.parse
from collections.abc import Callable
from typing import TypeVar

from inferry.backends import extras
from inferry.cluster.head import PRIVATE_ENV
from inferry.core import checks
from inferry.core.errors import Failure, InferryError
from inferry.system.channel import Channel
from inferry.system.process import describe_exit, start_child

T = TypeVar("T")

REACH_SECONDS = 5
JOIN_SECONDS = 30
QUIET_ENV = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_NUM_REDIS_GET_RETRIES": "2",  # Tries to reach the head, of five seconds each.
}


class Cluster:
    """A Ray cluster that a command works on. Without an address, one is started on this machine.

    Nothing starts before `join`. Each node gets `replicas` copies of the models, and a run stops
    once it has had no replica for `patience` seconds.
    """

    def __init__(self, address: str | None, replicas: int, patience: float) -> None:
        self.replicas = checks.integer("replicas", replicas, 1, 1024)
        self.patience = checks.number("ray_wait", patience, 1, 1e9)
        self._address = address
        self._endpoint = None if address is None else _split_address(address)
        if not extras.installed("ray"):
            raise extras.missing("ray", "--ray needs Ray")
        self._joined = False
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    async def join(self) -> None:
        if self._joined:
            return
        os.environ.update(PRIVATE_ENV)
        if self._endpoint:
            await self._check_reachable(self._endpoint)
        else:
            wait_for_head = self._start_head()
        for name, value in QUIET_ENV.items():
            os.environ.setdefault(name, value)
        import ray  # It is slow to import, so the head starts meanwhile.

        # At exit, it would wait for a join that we have given up.
        atexit.unregister(ray.shutdown)
        # Whatever `log_to_driver` says, Ray prints the cluster's mishaps on standard output.
        ray._private.worker._worker_logs_enabled = False  # noqa: SLF001 (Ray has no switch)
        # Otherwise Ray puts this folder on its workers' path, where a file can shadow a library.
        job = ray.job_config.JobConfig(_client_job=True)
        address = self._address or await _abandonable(wait_for_head)
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                await _abandonable(
                    lambda: ray.init(
                        address, job_config=job, log_to_driver=False, logging_level=logging.CRITICAL
                    )
                )
        except Exception as error:
            cause = str(error).rstrip(".") or f"it has taken {JOIN_SECONDS} s"
            raise InferryError(
                f"cannot join Ray at {address}: {cause}. The port must be the head's own (6379 by "
                "default), and this machine one of the cluster's nodes"
            ) from None
        self._cleanup.callback(ray.shutdown)
        self._joined = True

    async def _check_reachable(self, endpoint: tuple[str, int]) -> None:
        """Where nothing listens, Ray itself would go on trying."""
        try:
            probe = await _abandonable(lambda: socket.create_connection(endpoint, REACH_SECONDS))
            probe.close()
        except (OSError, UnicodeError) as error:
            raise InferryError(f"cannot reach Ray at {self._address}: {error}") from None

    def _start_head(self) -> Callable[[], str]:
        """Starts a Ray on this machine, and returns a function that waits for its address."""
        # Other users of this machine can reach loopback too.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        child, connection = start_child("inferry.cluster.head")
        self._cleanup.enter_context(connection)
        self._cleanup.callback(child.wait)
        self._cleanup.callback(_hang_up, connection)

        def address() -> str:
            for said in Channel(connection).receive(str | Failure):
                if isinstance(said, Failure):
                    raise InferryError(f"cannot start Ray: {said.message}")
                return str(said)
            raise InferryError(f"cannot start Ray: it {describe_exit(child.wait())}")

        return address


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _split_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port:
            return parts.hostname, parts.port
    return checks.refuse("ray_address", "the head's HOST:PORT", address)


async def _abandonable(work: Callable[[], T]) -> T:
    """Runs it in a thread that neither a cancellation nor the end of the program waits for."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="inferry-ray", daemon=True).start()
    return await asyncio.wrap_future(future)
