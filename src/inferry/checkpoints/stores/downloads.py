"""The models in the hub's cache, and those of them that `inferry pull` fetched."""

import contextlib
from pathlib import Path

import msgspec

from inferry.checkpoints import hub_cache
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.stores.base import FoundModel, variants_in
from inferry.core.errors import InferryError
from inferry.core.hub_names import HubName, parse_hub_name
from inferry.core.options import ModelOptions
from inferry.core.paths import WEIGHT_SUFFIXES

PULL_VERSION = 1
PULL_OPTIONS = ("quant", "backend", "onnx_file")  # They decide what is fetched and packed.


class _Pull(msgspec.Struct):
    """The record of one `inferry pull`. The field names are stored."""

    version: int
    model: str
    options: dict[str, str] = {}


def cached_models() -> list[FoundModel]:
    """Those on `main`, whichever program fetched them, and any other revision that was pulled."""
    sources = []
    for repository in sorted(hub_cache.repositories()):
        name = HubName(repository)
        commit = hub_cache.commit_of(name)
        if commit:
            variants = variants_in(hub_cache.snapshot(name, commit))
            sources += [repository + variant for variant, _ in variants]
    sources += [model.source for model in pulled_models() if "@" in model.source]
    return [FoundModel(source, source) for source in sources]


def remember_pull(options: ModelOptions) -> None:
    """Notes that a hub model was pulled. The note lies in its repository, and goes with it."""
    name = parse_hub_name(options.source)
    if name:
        kept = {key: value for key in PULL_OPTIONS if (value := getattr(options, key))}
        hub_cache.write_pull(name, msgspec.json.encode(_Pull(PULL_VERSION, options.source, kept)))


def pulled_models() -> list[FoundModel]:
    """Those whose weights are still here. A file that was pulled by two names has the shorter."""
    pulls = []
    for path in hub_cache.pull_paths():
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            pulls.append(msgspec.json.decode(path.read_bytes(), type=_Pull))
    by_weights: dict[Path, FoundModel] = {}
    for pull in sorted(pulls, key=lambda pull: len(pull.model)):
        weights = _weights_of(pull.model) if pull.version == PULL_VERSION else None
        if weights:
            by_weights.setdefault(weights, FoundModel(pull.model, pull.model, options=pull.options))
    return sorted(by_weights.values(), key=lambda model: model.name)


def _weights_of(source: str) -> Path | None:
    """The model's first GGUF file, or else its folder. None once it has been removed."""
    name = parse_hub_name(source)
    commit = name and hub_cache.commit_of(name)
    if not (name and commit):
        return None
    snapshot = hub_cache.snapshot(name, commit)
    try:
        parts = gguf_files(snapshot)
    except InferryError:
        return None
    if parts:
        return snapshot.folder / parts[0] if all(map(snapshot.has, parts)) else None
    has_weights = any(file.endswith(WEIGHT_SUFFIXES) for file in snapshot.listing)
    return snapshot.folder if has_weights else None
