"""Downloading a checkpoint into the hub's cache."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from tqdm import tqdm

from inferry.checkpoints.folder import (
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    Checkpoint,
    absence_mark,
    no_tokenizer,
    pickled_weights,
)
from inferry.core.errors import (
    CheckpointError,
    DownloadError,
    InferryError,
    ModelNotFoundError,
    UnsupportedModelError,
)
from inferry.core.events import Progress

TIMEOUT_SECONDS = 30
SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    WEIGHTS_INDEX,
)


def download_checkpoint(
    name: str, vet: Callable[[Checkpoint], object], on_progress: Callable[[Progress], None]
) -> Checkpoint:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _download(name, vet, on_progress)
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
                "check the name, or run `hf auth login` if it is private",
                param="model",
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DownloadError(f"cannot download {name}: {cause}") from None


def _download(
    name: str, vet: Callable[[Checkpoint], object], on_progress: Callable[[Progress], None]
) -> Checkpoint:
    listing = HfApi().model_info(name, timeout=TIMEOUT_SECONDS)
    published = {file.rfilename for file in listing.siblings or []}

    def fetch(file: str, revision: str | None) -> Path:
        if file not in published:
            raise CheckpointError(f"{name} has no {file}")
        reporter = _reporter(f"Downloading {file}", on_progress)
        return Path(hf_hub_download(name, file, revision=revision, tqdm_class=reporter))

    if "config.json" not in published:
        raise UnsupportedModelError(f"{name} has no config.json, so it is no transformers model")
    checkpoint = Checkpoint(name, fetch("config.json", listing.sha).parent, listing.sha)
    vet(checkpoint)
    if not published & {WEIGHTS, WEIGHTS_INDEX}:
        raise pickled_weights(name)
    if TOKENIZER not in published:
        raise no_tokenizer(name)
    for file in SMALL_FILES:
        if file in published:
            fetch(file, listing.sha)
        else:
            with contextlib.suppress(OSError):
                absence_mark(checkpoint, file).parent.mkdir(parents=True, exist_ok=True)
                absence_mark(checkpoint, file).touch()
    for file in checkpoint.weight_files():
        fetch(file, listing.sha)
    # Only now may the cache's `main` move, so that a broken update leaves the old copy in use.
    fetch("config.json", "main")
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
