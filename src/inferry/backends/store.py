"""The models that this machine has on disk: downloads, packed weights and cached prompts."""

import contextlib
from functools import partial
from pathlib import Path

import msgspec

from inferry.backends import prompt_store
from inferry.backends.choice import weight_files
from inferry.backends.native import packed_cache
from inferry.checkpoints import hub, hub_cache, hub_removal, names, stores
from inferry.checkpoints.gguf.files import gguf_files, gguf_names, models_among, parts_of
from inferry.checkpoints.other_kinds import refuse_other_kind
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
    prompt_bytes: int = 0
    store: str | None = None  # The other program whose files it is run from.
    store_bytes: int = 0  # The size of those, which are no download of ours.
    problem: str | None = None  # Why such a model cannot run.


class Stored(msgspec.Struct):
    """The files that one name stands for."""

    model: str
    packed: dict[Path, int]  # With their sizes.
    download: hub_removal.Removal | None
    prompts: list[prompt_store.StoredPrompts]


def local_models() -> list[LocalModel]:
    """The hub cache holds other programs' models too. Only those that we can run are listed."""
    models: dict[str, LocalModel] = {}
    for repository in hub_cache.repositories():
        if any(_can_run(repository, commit) for commit in hub_cache.commits(repository)):
            models[repository] = _describe(repository)
    for each in stores.other_programs_models():
        owner = stores.owner_of(each.source)
        models[each.source] = LocalModel(
            each.source, store=owner, store_bytes=each.size, problem=each.problem
        )

    def model_of(source: str) -> LocalModel:
        name = parse_hub_name(source)
        key = name.repository if name else source
        if key not in models:
            models[key] = _describe(key) if name else LocalModel(key)
        return models[key]

    for info in packed_cache.entries().values():
        packed = model_of(info.source).packed_bytes
        packed[info.quant] = packed.get(info.quant, 0) + info.size
    for prompts in prompt_store.stored_prompts():
        if prompts.source:
            model_of(prompts.source).prompt_bytes += prompts.size
    return [models[source] for source in sorted(models)]


def find(source: str) -> Stored:
    """What was made from a path; or all of a repository, one revision or one GGUF variant."""
    name = parse_hub_name(source)

    def belongs(other: str | None) -> bool:
        return other == source or bool(other and name and _is_within(other, name))

    packed = {
        path: info.size for path, info in packed_cache.entries().items() if belongs(info.source)
    }
    prompts = [each for each in prompt_store.stored_prompts() if belongs(each.source)]
    download = hub_removal.plan(name) if name else None
    if not (packed or prompts or download):
        if owner := stores.owner_of(source):
            advice = f"its files are {owner}'s, so remove it there"
        else:
            advice = f"`inferry ls` lists what is. {names.suggestion(source)}".rstrip(". ")
        raise ModelNotFoundError(f"nothing is stored for {source}; {advice}")
    return Stored(source, packed, download, prompts)


def remove(stored: Stored, *, keep_download: bool) -> int:
    """Deletes a model's prompts, packed weights and download. Returns the bytes that were freed."""
    freed = prompt_store.remove(stored.prompts)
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
        snapshot = hub_cache.snapshot(HubName(repository), commit)
        refuse_other_kind(snapshot)
        return hub.is_whole(snapshot, select)
    except InferryError:
        return False


def _whole_gguf_models(repository: str, commit: str) -> list[str]:
    files = gguf_names(hub_cache.snapshot(HubName(repository), commit).listing)
    return [first for first in models_among(files) if files.issuperset(parts_of(first))]


def _describe(repository: str) -> LocalModel:
    """Its revision is that of `main`, or else one that was pinned."""
    commit = hub_cache.commit_of(HubName(repository))
    if commit is None:
        runnable = (each for each in hub_cache.commits(repository) if _can_run(repository, each))
        commit = next(runnable, None)
    sizes = hub_removal.file_sizes(hub_cache.repository_folder(repository))
    whole_models = _whole_gguf_models(repository, commit) if commit else []
    return LocalModel(repository, commit, sum(sizes.values()), gguf_files=whole_models)
