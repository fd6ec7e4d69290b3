"""What the soak does to its own server, that server's workers and its folders."""

import contextlib
import itertools
import random
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.soak.cases import MODELS
from benchmarks.soak.clients import Client
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.routes import ROUTES
from tests.support import eventually, has_exited
from tests.support.server import Server

PAUSE_SECONDS = 0.5
FULL_DISK_SECONDS = 3


class Faults:
    """Each fault returns once it is over."""

    def __init__(self, server: Server, cache_folder: Path, ledger: Ledger) -> None:
        self._ledger = ledger
        self._numbers = itertools.count()
        self._server = server
        self._cache_folder = cache_folder
        self._rng = random.Random("faults")

    @property
    def that_replace_workers(self) -> list[Callable[[], None]]:
        return [self.kill, self.stall, self.forced_unload, self.damaged_weights]

    @property
    def that_spare_workers(self) -> list[Callable[[], None]]:
        return [self.pause, self.full_disk, self.damaged_prompts]

    def kill(self) -> None:
        with self._busy_worker() as (_, worker):
            worker.kill()

    def stall(self) -> None:
        """The server must notice, and kill the worker."""
        with self._busy_worker() as (model, worker):
            worker.suspend()
            self._server.complete(model=model)  # Only a worker that has work can stall.
            eventually(lambda: has_exited(worker.pid), 120)

    def forced_unload(self) -> None:
        with self._busy_worker() as (model, _):
            self._server.post("/v1/models/unload", model=model, force=True).raise_for_status()

    def damaged_weights(self) -> None:
        self._damage(self._rng.choice(sorted(self._cache_folder.glob("packed/*.packed"))))

    def pause(self) -> None:
        worker = self._worker(self._rng.choice(MODELS))
        worker.suspend()
        time.sleep(PAUSE_SECONDS)
        worker.resume()

    def full_disk(self) -> None:
        """No process of the server may write a byte to any file. The disk itself is not filled."""
        usual, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._limit_files((0, hard))
        time.sleep(FULL_DISK_SECONDS)
        self._limit_files((usual, hard))

    def damaged_prompts(self) -> None:
        for path in sorted(self._cache_folder.glob("prompts/*/*.block"))[::7]:
            self._damage(path)

    @contextlib.contextmanager
    def _busy_worker(self) -> Iterator[tuple[str, psutil.Process]]:
        """A model and its worker, in the middle of a reply on every route, streamed and not.

        The other clients' replies are too short for a fault to meet many of them.
        """
        model = self._rng.choice(MODELS)
        worker = self._worker(model)
        with contextlib.ExitStack() as replies:
            streaming = []
            for route, streams in itertools.product(ROUTES, (False, True)):
                client = Client(self._server.port, self._ledger, requests=1)
                job_id = f"soak-long-{next(self._numbers)}"
                replies.enter_context(client.awaiting_reply(model, route, streams, job_id))
                if streams:
                    streaming.append(client)
            for client in streaming:
                client.wait_for_first_bytes()  # Its job has then begun.
            yield model, worker

    def _worker(self, model: str) -> psutil.Process:
        eventually(lambda: self._server.complete(model=model).is_success, 120)
        workers = self._server.get("/v1/system")["workers"]
        (pid,) = [worker["pid"] for worker in workers if worker["model"] == model]
        return psutil.Process(pid)

    def _limit_files(self, limits: tuple[int, int]) -> None:
        server = psutil.Process(self._server.process.pid)
        server.rlimit(psutil.RLIMIT_FSIZE, limits)  # First, since new workers inherit it.
        for worker in server.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.rlimit(psutil.RLIMIT_FSIZE, limits)

    def _damage(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(self._rng.randbytes(256))
