"""One commit of a repository on the hub, reached with the hub's own client."""

import contextlib
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import filelock
from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from tqdm import tqdm

from inferry.checkpoints import hub_cache
from inferry.core.errors import CheckpointError, DownloadError, InferryError, ModelNotFoundError
from inferry.core.events import Progress
from inferry.core.hub_names import MAIN, HubName
from inferry.system import locks

TIMEOUT_SECONDS = 30
MOST_SKIPPED_BYTES = 2**28  # To reach a range on a server that sends only whole files.


class NoRangesError(Exception):
    """The server cannot give a part of a file."""


@contextlib.contextmanager
def hub_errors(name: HubName) -> Iterator[None]:
    """Turns whatever the client raises within the block into one of our errors."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except InferryError:
        raise
    except errors.GatedRepoError:
        raise DownloadError(
            f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelNotFoundError(
            f"{name.repository} has no branch, tag or commit {name.revision}", param="model"
        ) from None
    except Exception as error:  # The client lets its HTTP library's errors through, and OSError.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise ModelNotFoundError(
                f"{name} is neither a folder nor a model that the hub will give us; "
                "check the name, which is usually OWNER/MODEL, "
                "or run `hf auth login` if it is private",
                param="model",
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DownloadError(f"cannot download {name}: {cause}") from None


class RemoteCommit:
    """The commit that a name stands for now. All its files come from that one, whatever moves."""

    def __init__(self, name: HubName, on_progress: Callable[[Progress], None]) -> None:
        self.name = name
        self._on_progress = on_progress
        revision = None if name.revision == MAIN else name.revision
        info = HfApi().model_info(name.repository, revision=revision, timeout=TIMEOUT_SECONDS)
        self.commit = str(info.sha)
        self.task = str(info.pipeline_tag)
        self.files = {file.rfilename for file in info.siblings or [] if _is_inside(file.rfilename)}
        is_hash = re.fullmatch(r"[0-9a-f]{40}", self.commit)
        if not is_hash or (name.is_commit and self.commit != name.revision):
            raise DownloadError(f"the hub answered for {name} with the commit {self.commit:.50}")
        if not self.files:
            raise CheckpointError(f"{name} has no files")

    def require(self, file: str) -> None:
        if file not in self.files:
            raise CheckpointError(f"{self.name} has no {file}")

    def fetch(self, file: str) -> None:
        """Puts a file in the cache, where it appears only once it is whole."""
        self.require(file)
        reporter = reporter_class(f"Downloading {file}", self._on_progress)
        with self._turn_to_download(file):
            self._download(file, tqdm_class=reporter)

    @contextlib.contextmanager
    def _turn_to_download(self, file: str) -> Iterator[None]:
        """The client waits for another's download in silence, which would pass for a stall."""
        repository = self.name.repository
        lock = hub_cache.lock_path(repository, f"inferry-{zlib.crc32(file.encode()):08x}")
        folder = hub_cache.repository_folder(repository)

        def report(written: int) -> None:
            self._on_progress(Progress(f"Waiting for another download of {file}", written, 0))

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(locks.StuckLockError):  # The client's own lock still holds.
                stack.enter_context(
                    locks.holding(lock, lambda: folder.glob("blobs/*.incomplete"), report)
                )
            yield

    def is_cached(self, file: str) -> bool:
        """Whether the file's bytes are here, if only as those of another commit."""
        return bool(self._download(file, dry_run=True).is_cached)

    def _download(self, file: str, **options: Any) -> Any:
        root = hub_cache.cache_root()
        return hf_hub_download(
            self.name.repository, file, revision=self.commit, cache_dir=root, **options
        )

    def fetch_range(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        """Some of a file's bytes, and the size of all of it. Nothing is cached."""
        url = hf_hub_url(self.name.repository, file, revision=self.commit)
        headers = build_hf_headers()
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = max(TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            if response.status_code == 416:  # An empty file has no range.
                raise NoRangesError
            hf_raise_for_status(response)
            if response.status_code == 206:
                skipped = 0
                size = response.headers.get("Content-Range", "").rpartition("/")[2]
            else:
                skipped = start
                size = response.headers.get("Content-Length", "")
            if not size.isdecimal() or skipped > MOST_SKIPPED_BYTES:
                raise NoRangesError
            wanted = skipped + min(stop, int(size)) - start
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= wanted:
                    break
        if len(data) < wanted:
            raise NoRangesError
        return bytes(data[skipped:wanted]), int(size)


def _is_inside(file: str) -> bool:
    path = PurePosixPath(file)
    return not (path.is_absolute() or ".." in path.parts or "\\" in file or ":" in file)


def remove_abandoned_downloads(repository: str) -> None:
    """Deletes the partial files of processes that were killed, as a worker is on Ctrl-C.

    The client names each BLOB.RANDOM.incomplete, and never resumes one. It holds the blob's lock
    while it writes.
    """
    for path in hub_cache.repository_folder(repository).glob("blobs/*.*.incomplete"):
        lock = hub_cache.lock_path(repository, path.name.partition(".")[0])
        with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):  # Timeout is one.
            path.unlink()


def reporter_class(task: str, on_progress: Callable[[Progress], None]) -> Any:
    """A tqdm class for one file's download, since the client reports progress to nothing else.

    The client may make two bars of it, for the bytes that are received and those that are written,
    and it winds a bar back where a server cannot resume. Only a new furthest point is reported.
    """
    furthest = 0

    class Reporter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)
            self._size = total or 0  # The client may raise `total` to a guess of its own.

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            done = min(int(self.n), self._size) if self._size else int(self.n)
            if done > furthest:
                furthest = done
                on_progress(Progress(task, done, self._size))

    return Reporter
