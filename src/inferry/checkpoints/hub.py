"""Finding a model: in a folder, in the hub's local cache, or on the hub."""

import itertools
import logging
import re
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from inferry.checkpoints.folder import CONFIG, Checkpoint, Select
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.manifest import may_lack_files, needed_files
from inferry.core.errors import (
    DownloadError,
    InferryError,
    ModelNotFoundError,
    UnsupportedModelError,
)
from inferry.core.events import Progress

HUB_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
VARIANT = re.compile(r"[\w.-]{1,200}")  # What follows the colon in OWNER/MODEL:Q4_K_M.

log = logging.getLogger("inferry")


def is_hub_name(source: str) -> bool:
    name, colon, variant = source.partition(":")
    if colon and not VARIANT.fullmatch(variant):
        return False
    return bool(HUB_NAME.fullmatch(name))


def open_checkpoint(
    source: str,
    *,
    download: bool,
    select: Select,
    on_progress: Callable[[Progress], None],
    refresh: bool = False,
) -> Checkpoint:
    """Opens a local path or a hub name. A cached model opens without the network.

    `select` names the weights that are needed, and `refresh` asks the hub in spite of the cache.
    """
    if Path(source).is_absolute():
        return open_folder(source)
    if not is_hub_name(source):
        raise ModelNotFoundError(
            f"{source!r} is neither a folder nor a hub name such as owner/model[:QUANT]",
            param="model",
        )
    cached = None if refresh else open_cached(source)
    cache_error = None
    try:
        if cached and not is_whole(cached, select):
            cached = None
        if cached and not (download and may_lack_files(cached)):
            return cached
    except InferryError as error:  # The hub may have other weights, which would do.
        cached = None
        cache_error = error
    if not download:
        raise cache_error or ModelNotFoundError(
            f"{source} is not on this machine; fetch it with `inferry pull {source}`", param="model"
        )
    from inferry.checkpoints.download import download_checkpoint  # Slow to import.

    try:
        return download_checkpoint(source, select, on_progress)
    except (DownloadError, ModelNotFoundError) as error:
        if not cached:
            raise cache_error or error from None
        log.warning(
            "using a copy of %s that may lack its chat template, pooling or defaults: %s",
            source,
            error,
        )
        return cached


def is_whole(cached: Checkpoint, select: Select) -> bool:
    """Whether a cached copy has every file that a load needs."""
    if not any(name.endswith((".safetensors", ".onnx", ".gguf")) for name in cached.listing):
        return False
    needed = itertools.chain(select(cached), needed_files(cached))
    return all(cached.has(name) for name in needed)


def open_folder(source: str) -> Checkpoint:
    """Opens a local folder, or a GGUF or ONNX file in one."""
    path = Path(source)
    if path.is_dir():
        return Checkpoint(source, path)
    if not path.exists():
        raise ModelNotFoundError(f"there is no folder or file {source}", param="model")
    if path.suffix.lower() not in (".gguf", ".onnx"):
        raise UnsupportedModelError(
            f"{source} is no .gguf or .onnx file; "
            "give one, or a folder with config.json and its weights"
        )
    # An export lies beside its configuration, or in a folder of its own below it.
    folder = path.parent
    if folder.name == "onnx" and not (folder / CONFIG).exists():
        folder = folder.parent
    return Checkpoint(source, folder, file=path.relative_to(folder).as_posix())


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def repository_folder(name: str) -> Path:
    repository = name.partition(":")[0]
    return cache_root() / f"models--{repository.replace('/', '--')}"


def cached_names() -> list[str]:
    folders = cache_root().glob("models--*")
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def cached_revision(name: str) -> str | None:
    try:
        return (repository_folder(name) / "refs" / "main").read_text().strip()
    except OSError:
        return None


def look_inside(found: Checkpoint) -> Checkpoint:
    """Opens a checkpoint's GGUF file, if that is its model. Any other is returned as it is."""
    names = gguf_files(found)
    return GgufCheckpoint(found, names) if names else found


def open_cached(name: str) -> Checkpoint | None:
    """The hub cache's copy of the main branch, which may not be whole.

    The cache's layout is documented and stable. Asking the hub client would add a third of a
    second of imports to every load.
    """
    revision = cached_revision(name)
    if not revision:
        return None
    return Checkpoint(name, repository_folder(name) / "snapshots" / revision, revision)
