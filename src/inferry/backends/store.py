"""The models that this machine has on disk: downloads, and packed weights."""

import contextlib
from functools import partial
from pathlib import Path

import msgspec

from inferry.backends.choice import weight_files
from inferry.backends.native import packed_cache
from inferry.checkpoints import hub, hub_cache, hub_removal
from inferry.checkpoints.gguf.files import gguf_files, gguf_names, models_among, parts_of
from inferry.core.errors import InferryError, ModelNotFoundError
from inferry.core.hub_names import HubName, parse_hub_name
from inferry.core.options import ModelOptions


class LocalModel(msgspec.Struct):
    """What one model takes up on disk. A repository counts as one, whatever it holds."""

    model: str
    revision: str | None = None
    download_bytes: int = 0
    packed_bytes: dict[str, int] = {}  # By quantization.
    gguf_files: list[str] = []  # The whole models in that revision, each by its first part.


class Stored(msgspec.Struct):
    """The files that one name stands for."""

    model: str
    packed: dict[Path, int]  # With their sizes.
    download: hub_removal.Removal | None


def local_models() -> list[LocalModel]:
    """The hub cache holds other programs' models too. Only those that we can run are listed."""
    models: dict[str, LocalModel] = {}
    for repository in hub_cache.repositories():
        if any(_can_run(repository, commit) for commit in hub_cache.commits(repository)):
            models[repository] = _describe(repository)
    for info in packed_cache.entries().values():
        name = parse_hub_name(info.source)
        source = name.repository if name else info.source
        if source not in models:
            models[source] = _describe(source) if name else LocalModel(source)
        packed = models[source].packed_bytes
        packed[info.quant] = packed.get(info.quant, 0) + info.size
    return [models[source] for source in sorted(models)]


def find(source: str) -> Stored:
    """A path's packed weights; or all of a repository, one revision or one GGUF variant."""
    name = parse_hub_name(source)
    packed = {
        path: info.size
        for path, info in packed_cache.entries().items()
        if info.source == source or (name and _is_within(info.source, name))
    }
    download = hub_removal.plan(name) if name else None
    if not (packed or download):
        raise ModelNotFoundError(f"nothing is stored for {source}; `inferry ls` lists what is")
    return Stored(source, packed, download)


def remove(stored: Stored, *, keep_download: bool) -> int:
    """Deletes a model's packed weights and its download. Returns the bytes that were freed."""
    freed = 0
    for path, size in stored.packed.items():
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            freed += size
    if stored.download and not keep_download:
        freed += stored.download.carry_out()
    return freed


def _is_within(source: str, removed: HubName) -> bool:
    """Whether a model goes with the removed one, however each is spelled."""
    name = parse_hub_name(source)
    if not name or name.repository != removed.repository:
        return False
    if removed == HubName(removed.repository):
        return True
    commit = hub_cache.commit_of(removed)
    if not commit or hub_cache.commit_of(name) != commit:
        return False
    if not removed.variant:
        return True
    try:
        files, removed_files = (
            gguf_files(hub_cache.snapshot(each, commit)) for each in (name, removed)
        )
    except InferryError:
        return False
    return files == removed_files


def _can_run(repository: str, commit: str) -> bool:
    if _whole_gguf_models(repository, commit):
        return True  # Which of them runs depends on the variant that a user names.
    select = partial(weight_files, options=ModelOptions(source=repository, device="cpu"))
    try:
        return hub.is_whole(hub_cache.snapshot(HubName(repository), commit), select)
    except InferryError:
        return False


def _whole_gguf_models(repository: str, commit: str) -> list[str]:
    names = gguf_names(hub_cache.snapshot(HubName(repository), commit).listing)
    return [first for first in models_among(names) if names.issuperset(parts_of(first))]


def _describe(repository: str) -> LocalModel:
    """Its revision is that of `main`, or else one that was pinned."""
    commit = hub_cache.commit_of(HubName(repository))
    if commit is None:
        runnable = (each for each in hub_cache.commits(repository) if _can_run(repository, each))
        commit = next(runnable, None)
    sizes = hub_removal.file_sizes(hub_cache.repository_folder(repository))
    whole_models = _whole_gguf_models(repository, commit) if commit else []
    return LocalModel(repository, commit, sum(sizes.values()), gguf_files=whole_models)
