"""The models that this machine has on disk: downloads, and packed weights."""

import shutil
from functools import partial
from pathlib import Path

import msgspec

from inferry.backends.choice import weight_files
from inferry.backends.native import packed_cache
from inferry.checkpoints import hub
from inferry.core.errors import InferryError, InvalidRequestError, ModelNotFoundError
from inferry.core.options import ModelOptions


class LocalModel(msgspec.Struct):
    model: str
    revision: str | None = None
    download_bytes: int = 0
    packed_bytes: dict[str, int] = {}  # By quantization.


def local_models() -> list[LocalModel]:
    """The hub cache holds other programs' models too. Only those that we can run are listed."""
    sources = {_owner(entry.source) for entry in packed_cache.entries().values()}
    return [
        _describe(source) for source in sorted(sources | set(filter(_runs, hub.cached_names())))
    ]


def _owner(source: str) -> str:
    """A repository holds all of its GGUF variants."""
    return source.partition(":")[0] if hub.is_hub_name(source) else source


def find(source: str) -> LocalModel:
    if _owner(source) != source:
        raise InvalidRequestError(
            f"a repository is removed whole: name {_owner(source)}", param="model"
        )
    model = _describe(source)
    if not (model.download_bytes or model.packed_bytes):
        raise ModelNotFoundError(f"nothing is stored for {source}; `inferry ls` lists what is")
    return model


def remove(model: LocalModel, *, keep_download: bool) -> int:
    """Returns the bytes that were freed."""
    for path, entry in packed_cache.entries().items():
        if _owner(entry.source) == model.model:
            path.unlink(missing_ok=True)
    freed = sum(model.packed_bytes.values())
    if not keep_download and (folder := _download_folder(model.model)):
        shutil.rmtree(folder)
        freed += model.download_bytes
    return freed


def _runs(name: str) -> bool:
    select = partial(weight_files, options=ModelOptions(source=name, device="cpu"))
    if not (checkpoint := hub.open_cached(name)):
        return False
    if any(each.lower().endswith(".gguf") for each in checkpoint.listing):  # Whichever is named.
        return True
    try:
        return hub.is_whole(checkpoint, select)
    except InferryError:
        return False


def _download_folder(source: str) -> Path | None:
    if not hub.HUB_NAME.fullmatch(source):
        return None
    return folder if (folder := hub.repository_folder(source)).is_dir() else None


def _describe(source: str) -> LocalModel:
    packed: dict[str, int] = {}
    for each in packed_cache.entries().values():
        if _owner(each.source) == source:
            packed[each.quant] = packed.get(each.quant, 0) + each.size
    model = LocalModel(source, packed_bytes=packed)
    if folder := _download_folder(source):
        files = {path.resolve() for path in folder.rglob("*") if path.is_file()}
        model.download_bytes = sum(path.stat().st_size for path in files)
        model.revision = hub.cached_revision(source)
    return model
