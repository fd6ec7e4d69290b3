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
    """What one model takes up on disk."""

    model: str
    revision: str | None = None
    download_bytes: int = 0
    packed_bytes: dict[str, int] = {}  # By quantization.


def local_models() -> list[LocalModel]:
    """The hub cache holds other programs' models too. Only those that we can run are listed."""
    packed = {_without_variant(info.source) for info in packed_cache.entries().values()}
    downloaded = {name for name in hub.cached_names() if _can_run(name)}
    return [_describe(source) for source in sorted(packed | downloaded)]


def _without_variant(source: str) -> str:
    """A repository holds all of its GGUF variants."""
    return source.partition(":")[0] if hub.is_hub_name(source) else source


def find(source: str) -> LocalModel:
    if _without_variant(source) != source:
        raise InvalidRequestError(
            f"a repository is removed whole: name {_without_variant(source)}", param="model"
        )
    model = _describe(source)
    if not (model.download_bytes or model.packed_bytes):
        raise ModelNotFoundError(f"nothing is stored for {source}; `inferry ls` lists what is")
    return model


def remove(model: LocalModel, *, keep_download: bool) -> int:
    """Deletes a model's packed weights and its download. Returns the bytes that were freed."""
    for path, info in packed_cache.entries().items():
        if _without_variant(info.source) == model.model:
            path.unlink(missing_ok=True)
    freed = sum(model.packed_bytes.values())
    folder = _download_folder(model.model)
    if folder and not keep_download:
        shutil.rmtree(folder)
        freed += model.download_bytes
    return freed


def _can_run(name: str) -> bool:
    select = partial(weight_files, options=ModelOptions(source=name, device="cpu"))
    checkpoint = hub.open_cached(name)
    if not checkpoint:
        return False
    if any(file.lower().endswith(".gguf") for file in checkpoint.listing):
        return True  # Which of its files runs depends on the variant that a user names.
    try:
        return hub.is_whole(checkpoint, select)
    except InferryError:
        return False


def _download_folder(source: str) -> Path | None:
    if not hub.HUB_NAME.fullmatch(source):
        return None
    folder = hub.repository_folder(source)
    return folder if folder.is_dir() else None


def _describe(source: str) -> LocalModel:
    packed: dict[str, int] = {}
    for info in packed_cache.entries().values():
        if _without_variant(info.source) == source:
            packed[info.quant] = packed.get(info.quant, 0) + info.size
    model = LocalModel(source, packed_bytes=packed)
    if folder := _download_folder(source):
        files = {path.resolve() for path in folder.rglob("*") if path.is_file()}
        model.download_bytes = sum(path.stat().st_size for path in files)
        model.revision = hub.cached_revision(source)
    return model
