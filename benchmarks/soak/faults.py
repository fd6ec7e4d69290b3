"""What the soak does to its own server, that server's workers and its folders."""

import contextlib
import random
import resource
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.soak.cases import MODELS
from tests.support import eventually, has_exited
from tests.support.server import Server

PAUSE_SECONDS = 0.5
FULL_DISK_SECONDS = 3


class Faults:
    """Each fault returns once it is over."""

    def __init__(self, server: Server, cache_folder: Path) -> None:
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
        self._worker().kill()

    def stall(self) -> None:
        """The server must notice, and kill the worker."""
        worker = self._worker()
        worker.suspend()
        # The clients may have finished, and only a worker that has work can stall.
        for model in MODELS:
            self._server.complete(model=model)
        eventually(lambda: has_exited(worker.pid), 120)

    def forced_unload(self) -> None:
        model = self._rng.choice(MODELS)
        self._server.post("/v1/models/unload", model=model, force=True).raise_for_status()

    def damaged_weights(self) -> None:
        self._damage(self._rng.choice(sorted(self._cache_folder.glob("packed/*.packed"))))

    def pause(self) -> None:
        worker = self._worker()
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

    def _worker(self) -> psutil.Process:
        model = self._rng.choice(MODELS)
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
