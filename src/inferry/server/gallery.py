"""Pictures that wait on disk for their URLs to be fetched.

A file's name is its secret, and its modification time is when it expires. Nothing else is kept, so
URLs outlive a restart, and servers may share the folder. Any file may be deleted at any time.
"""

import asyncio
import contextlib
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from inferry.core.errors import InferryError
from inferry.core.limits import Limits
from inferry.system import host

NAME = re.compile(r"[0-9a-f]{48}\.png")
WRITE_SECONDS = 60  # A partial file that is older was left by a crash.


class Gallery:
    """The folder of generated pictures, with its quota and the timer that deletes them."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._folder = host.cache_folder() / "images-v1"
        self._lock = threading.Lock()
        self._timer: asyncio.TimerHandle | None = None

    def prepare(self) -> None:
        """Refuses a folder that cannot be written, before minutes are spent on a picture."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(self._folder, os.W_OK):
            raise _unwritable("its cache folder cannot be written")

    async def keep(self, pictures: Sequence[bytes]) -> list[str]:
        """Stores pictures, and returns their names. If the quota is full, the oldest go early."""
        size = sum(map(len, pictures))
        self._limits.enforce("image_url_bytes", size, "response_format", "bytes of pictures")
        try:
            return await asyncio.to_thread(self._write, pictures, size)
        except OSError as error:
            raise _unwritable(error.strerror) from None
        finally:
            self.watch()

    def read(self, name: str) -> bytes | None:
        path = self._folder / name
        with contextlib.suppress(OSError):
            if NAME.fullmatch(name) and path.stat().st_mtime > time.time():
                return path.read_bytes()
        return None

    def watch(self) -> None:
        """Deletes each picture as it expires, and sleeps while there are none."""
        loop = asyncio.get_running_loop()

        def wait(swept: asyncio.Future[float]) -> None:
            if self._timer:
                self._timer.cancel()
            expiry = math.inf if swept.cancelled() else swept.result()
            if expiry < math.inf:
                self._timer = loop.call_later(max(1, expiry - time.time()), self.watch)

        loop.run_in_executor(None, self._sweep_alone).add_done_callback(wait)

    def _write(self, pictures: Sequence[bytes], size: int) -> list[str]:
        names = [f"{secrets.token_hex(24)}.png" for _ in pictures]
        expiry = time.time() + min(self._limits.image_url_seconds, 2**31)
        with self._lock:
            self.prepare()
            self._sweep(size)
            for name, png in zip(names, pictures, strict=True):
                partial = self._folder / f"{name}.partial"
                try:
                    partial.write_bytes(png)
                    os.utime(partial, (expiry, expiry))
                    partial.replace(self._folder / name)
                finally:
                    partial.unlink(missing_ok=True)
        return names

    def _sweep_alone(self) -> float:
        with self._lock:
            return self._sweep(0)

    def _sweep(self, room: int) -> float:
        """Deletes what has expired or leaves no `room`, and returns when the next will expire."""
        files: list[tuple[float, int, Path]] = []
        for path in self._folder.glob("*.png*"):
            with contextlib.suppress(OSError):
                stat = path.stat()
                grace = 0 if path.suffix == ".png" else WRITE_SECONDS
                files.append((stat.st_mtime + grace, stat.st_size, path))
        used = room
        now = time.time()
        soonest = math.inf
        for expiry, size, path in sorted(files, reverse=True):
            used += size
            if expiry > now and used <= self._limits.image_url_bytes:
                soonest = expiry
            else:
                with contextlib.suppress(OSError):
                    path.unlink()
        return soonest


def _unwritable(cause: str | None) -> InferryError:
    return InferryError(
        f"the server cannot keep pictures for URLs ({cause}); ask for the response_format b64_json",
        param="response_format",
    )
