"""Downloading a checkpoint into the hub's cache."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from tqdm import tqdm

from inferry.checkpoints.folder import CONFIG, Checkpoint, Select, absence_mark
from inferry.checkpoints.kinds import MODEL_INDEX
from inferry.checkpoints.manifest import SMALL_FILES, needed_files
from inferry.core.errors import (
    CheckpointError,
    DownloadError,
    InferryError,
    ModelNotFoundError,
)
from inferry.core.events import Progress

TIMEOUT_SECONDS = 30


def download_checkpoint(
    name: str, select: Select, on_progress: Callable[[Progress], None]
) -> Checkpoint:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _download(name, select, on_progress)
    except InferryError:
        raise
    except errors.GatedRepoError:
        raise DownloadError(
            f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`"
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


def _download(name: str, select: Select, on_progress: Callable[[Progress], None]) -> Checkpoint:
    repository = name.partition(":")[0]
    info = HfApi().model_info(repository, timeout=TIMEOUT_SECONDS)
    published = {file.rfilename for file in info.siblings or []}

    def fetch(file: str, revision: str | None) -> Path:
        if file not in published:
            raise CheckpointError(f"{name} has no {file}")
        reporter = _reporter(f"Downloading {file}", on_progress)
        return Path(hf_hub_download(repository, file, revision=revision, tqdm_class=reporter))

    if not published:
        raise CheckpointError(f"{name} has no files")
    # Any small file shows where the snapshot lies.
    small_files = (CONFIG, MODEL_INDEX, "README.md", ".gitattributes")
    first = next((file for file in small_files if file in published), min(published))
    snapshot = fetch(first, info.sha).parents[first.count("/")]
    checkpoint = Checkpoint(name, snapshot, info.sha)
    checkpoint.listing = published
    weights = select(checkpoint)  # It may refuse the model, before any large file is fetched.
    for file in itertools.chain(needed_files(checkpoint), weights):
        fetch(file, info.sha)
    for file in {CONFIG, *SMALL_FILES} - published:
        with contextlib.suppress(OSError):
            absence_mark(checkpoint, file).parent.mkdir(parents=True, exist_ok=True)
            absence_mark(checkpoint, file).touch()
    # Only now may the cache's `main` move, so that a broken update leaves the old copy in use.
    fetch(first, "main")
    return checkpoint


def _reporter(task: str, on_progress: Callable[[Progress], None]) -> Any:
    """The hub client reports progress only to a tqdm class."""

    class Reporter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            on_progress(Progress(task, int(self.n), int(self.total or 0)))

    return Reporter
