"""Finding a model: in a folder, in the hub's local cache, or on the hub."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from inferry.checkpoints.folder import TOKENIZER, Checkpoint, absence_mark
from inferry.core.errors import DownloadError, ModelNotFoundError, UnsupportedModelError
from inferry.core.events import Progress

HUB_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)

log = logging.getLogger("inferry")


def open_checkpoint(
    source: str,
    *,
    download: bool,
    vet: Callable[[Checkpoint], object],
    on_progress: Callable[[Progress], None],
    refresh: bool = False,
) -> Checkpoint:
    """A cached model opens without the network. `vet` may refuse one before its weights come."""
    if Path(source).is_absolute():
        return open_folder(source)
    if not HUB_NAME.fullmatch(source):
        raise ModelNotFoundError(
            f"{source!r} is neither a folder nor a hub name such as owner/model", param="model"
        )
    cached = None if refresh else open_cached(source)
    if cached and not (download and _may_lack_files(cached)):
        return cached
    if not download:
        raise ModelNotFoundError(
            f"{source} is not on this machine; fetch it with `inferry pull {source}`", param="model"
        )
    from inferry.checkpoints.download import download_checkpoint  # Slow to import.

    try:
        return download_checkpoint(source, vet, on_progress)
    except (DownloadError, ModelNotFoundError) as error:
        if not cached:
            raise
        log.warning(
            "using a copy of %s that may lack its chat template or defaults: %s", source, error
        )
        return cached


def _may_lack_files(cached: Checkpoint) -> bool:
    """Another program may have fetched only the files that it needed."""
    wanted = ["tokenizer_config.json", "generation_config.json"]
    wanted += ["preprocessor_config.json"] * ("vision_config" in cached.config)
    if not cached.has("chat_template.json") and "chat_template" not in cached.read_optional(
        wanted[0]
    ):
        wanted.append("chat_template.jinja")
    return not all(cached.has(name) or absence_mark(cached, name).exists() for name in wanted)


def open_folder(source: str) -> Checkpoint:
    path = Path(source)
    if path.is_dir():
        return Checkpoint(source, path)
    if path.exists():
        raise UnsupportedModelError(
            f"{source} is a file; give a folder with config.json and safetensors weights"
        )
    raise ModelNotFoundError(f"there is no folder {source}", param="model")


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def repository_folder(name: str) -> Path:
    return cache_root() / f"models--{name.replace('/', '--')}"


def cached_names() -> list[str]:
    folders = cache_root().glob("models--*")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def cached_revision(name: str) -> str | None:
    try:
        return (repository_folder(name) / "refs" / "main").read_text().strip()
    except OSError:
        return None


def open_cached(name: str) -> Checkpoint | None:
    """The hub cache's copy of the main branch, if it is whole.

    The cache's layout is documented and stable. Asking the hub client would add a third of a
    second of imports to every load.
    """
    if not (revision := cached_revision(name)):
        return None
    checkpoint = Checkpoint(name, repository_folder(name) / "snapshots" / revision, revision)
    needed = ["config.json", TOKENIZER, *checkpoint.weight_files()]
    return checkpoint if all(map(checkpoint.has, needed)) else None
