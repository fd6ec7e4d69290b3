"""Finding a model: in a folder, another program's store, the hub's local cache, or on the hub."""

import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from inferry.checkpoints import file_kinds, hub_cache, stores
from inferry.checkpoints.file_kinds import FileKind
from inferry.checkpoints.folder import CONFIG, Checkpoint, Select, Vet
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.manifest import may_lack_files, needed_files
from inferry.checkpoints.other_kinds import refuse_other_kind
from inferry.checkpoints.stores.ollama import OllamaFiles
from inferry.checkpoints.stores.ollama_model import OllamaCheckpoint
from inferry.core.errors import (
    CheckpointError,
    DownloadError,
    InferryError,
    ModelNotFoundError,
    UnsupportedModelError,
)
from inferry.core.events import Progress
from inferry.core.hub_names import parse_hub_name
from inferry.core.paths import WEIGHT_SUFFIXES
from inferry.system.files import real_path

KINDS_BY_SUFFIX = {".gguf": file_kinds.GGUF, ".onnx": file_kinds.ONNX}

log = logging.getLogger("inferry")


def open_checkpoint(
    source: str,
    *,
    download: bool,
    select: Select,
    vet: Vet,
    on_progress: Callable[[Progress], None],
    refresh: bool = False,
) -> Checkpoint:
    """Opens a local path or a hub name. A cached model opens without the network.

    `select` names the weights that are needed, and `vet` may refuse the model before they are
    downloaded. `refresh` asks the hub in spite of the cache.
    """
    if in_place := open_in_place(source):
        return in_place
    name = parse_hub_name(source)
    if not name:
        raise ModelNotFoundError(
            f"{source!r} is neither a folder nor a hub name such as owner/model[@REVISION][:QUANT]",
            param="model",
        )
    cached = None if refresh else open_cached(source)
    cache_error = None
    try:
        if cached:
            refuse_other_kind(cached)
        if cached and not is_whole(cached, select):
            cached = None
        if cached and not (download and may_lack_files(cached)):
            return cached
    except InferryError as error:  # The hub may have other weights, which would do.
        cached = None
        cache_error = error
    if not download:
        whole = source if "/" in name.repository else "OWNER/MODEL"  # The hub has no short names.
        raise cache_error or ModelNotFoundError(
            f"{source} is not on this machine; fetch it with `inferry pull {whole}`", param="model"
        )
    if isinstance(cache_error, ModelNotFoundError):  # Only the hub can say which files there are.
        cache_error = None
    from inferry.checkpoints.download import download_checkpoint  # Slow to import.

    try:
        return download_checkpoint(name, select, vet, on_progress)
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
    if not any(name.lower().endswith(WEIGHT_SUFFIXES) for name in cached.listing):
        return False
    needed = itertools.chain(select(cached), needed_files(cached))
    return all(cached.has(name) for name in needed)


def open_local(source: str) -> Checkpoint | None:
    """Whatever of a model is on this machine. Nothing is downloaded."""
    return open_in_place(source) or open_cached(source)


def open_in_place(source: str) -> Checkpoint | None:
    """Opens a path, or a model in another program's store. For a hub name it gives None."""
    if Path(source).is_absolute():
        return open_folder(source)
    return stores.open_in_place(source) if stores.owner_of(source) else None


def open_cached(source: str) -> Checkpoint | None:
    """The hub cache's copy of a name's revision, which may not be whole."""
    name = parse_hub_name(source)
    commit = name and hub_cache.commit_of(name)
    return hub_cache.snapshot(name, commit) if name and commit else None


def open_folder(source: str) -> Checkpoint:
    """Opens a local folder, or a GGUF or ONNX file in one."""
    path = Path(source)
    if path.is_dir():
        return Checkpoint(source, path)
    if not path.exists():
        link = f", only a link to {real_path(path)}" if os.path.lexists(path) else ""
        raise ModelNotFoundError(f"there is no folder or file {source}{link}", param="model")
    kind = _kind_of_model_file(path)
    # An export lies beside its configuration, or in a folder of its own below it.
    folder = path.parent
    if folder.name == "onnx" and not (folder / CONFIG).exists():
        folder = folder.parent
    checkpoint = Checkpoint(source, folder, file=path.relative_to(folder).as_posix())
    checkpoint.file_kind = kind
    return checkpoint


def _kind_of_model_file(path: Path) -> FileKind:
    """GGUF or ONNX, by the first bytes. Only where those say nothing does the name count."""
    advice = "give one, or a folder with config.json and its weights"
    if not path.is_file():  # Reading a pipe would wait for ever.
        raise UnsupportedModelError(f"{path} is no regular GGUF or ONNX file; {advice}")
    found = file_kinds.kind_of(file_kinds.read_start(path))
    named = KINDS_BY_SUFFIX.get(path.suffix.lower())
    if found and found in KINDS_BY_SUFFIX.values():
        return found
    if found and named:
        raise CheckpointError(file_kinds.mismatch(path, found, named.name))
    if named:
        return named  # Its reader will say what is wrong with it.
    if found in (file_kinds.JSON, file_kinds.TEXT):
        raise UnsupportedModelError(f"{path} is {found.name}, not a GGUF or ONNX file; {advice}")
    if found:
        raise UnsupportedModelError(file_kinds.mismatch(path, found, "a GGUF or ONNX file"))
    raise UnsupportedModelError(f"{path} is no GGUF or ONNX file; {advice}")


def look_inside(found: Checkpoint) -> Checkpoint:
    """Opens a checkpoint's GGUF file, if that is its model. Any other is returned as it is.

    A model of a kind that no backend runs is refused.
    """
    checkpoint = found
    if isinstance(found, OllamaFiles):
        checkpoint = OllamaCheckpoint(found)
    elif names := gguf_files(found):
        checkpoint = GgufCheckpoint(found, names)
    refuse_other_kind(checkpoint)
    return checkpoint
