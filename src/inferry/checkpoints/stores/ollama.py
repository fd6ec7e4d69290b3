"""Ollama's store.

A model is a manifest, at HOST/NAMESPACE/MODEL/TAG within `manifests-v2/` or the older `manifests/`.
It lists layers, and each of those is a file in `blobs/` that is named by its hash: the weights as
GGUF, and the parts of the Modelfile. A manifest may instead list one manifest for each runner.
"""

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

import msgspec

from inferry.checkpoints import file_kinds
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.stores.base import FoundModel, children
from inferry.core.errors import (
    CheckpointError,
    InferryError,
    ModelNotFoundError,
    UnsupportedModelError,
)
from inferry.core.paths import expand_home

PROGRAM = "Ollama"
SCHEME = "ollama://"
MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # Where both have a model, the first counts.
OWN_HOSTS = ("registry.ollama.ai", "ollama.com")
LINUX_SERVICE = Path("/usr/share/ollama/.ollama/models")
LAYER_TYPE = "application/vnd.ollama.image."
DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
MOST_MANIFEST_BYTES = 2**24


class _Layer(msgspec.Struct, rename="camel"):
    digest: str
    media_type: str = ""


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None
    manifests: "list[_Manifest] | None" = None
    runner: str = ""  # These two are in the entries of `manifests`.
    digest: str = ""


class OllamaFiles(Checkpoint):
    """The blobs of one model. Its revision is the ID that `ollama ls` shows."""

    def __init__(self, source: str, blobs: Path, revision: str, layers: dict[str, list[str]]):
        super().__init__(source, blobs, revision, layers["model"][0])
        self.file_kind = file_kinds.GGUF
        self.parts = layers["model"]
        self.layers = layers  # The blobs' names, by their kind: `model`, `template` and so on.

    @property
    def modelfile_blobs(self) -> list[str]:
        """Those that shape a reply, besides the weights."""
        kinds = ("projector", "template", "prompt", "system", "params", "messages")
        return [name for kind in kinds for name in self.layers.get(kind, [])]


def roots() -> list[Path]:
    """On Linux, Ollama usually runs as a service, under a user of its own."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [expand_home(chosen).absolute()]
    own = expand_home("~/.ollama/models")
    return [own, LINUX_SERVICE] if sys.platform == "linux" else [own]


def models() -> list[FoundModel]:
    found = []
    for name, manifest in sorted(_manifests().items()):
        try:
            files = _open(name, manifest)
            size = sum((files.folder / part).stat().st_size for part in files.parts)
            found.append(FoundModel(files.source, name, size))
        except (InferryError, OSError) as error:
            problem = str(error).removeprefix(f"{SCHEME}{name} ")
            found.append(FoundModel(SCHEME + name, name, problem=problem))
    return found


def open_model(name: str) -> OllamaFiles:
    """Takes a name as Ollama does: in any case, with or without its host, namespace and tag."""
    *place, last = name.split("/")
    model, _, tag = last.partition(":")
    defaults = [OWN_HOSTS[0], "library"][: max(0, 2 - len(place))]
    host, namespace, *rest = [*defaults, *place]
    wanted = _shortest_name(host, namespace, "/".join([*rest, model]), tag or "latest")
    for stored, manifest in _manifests().items():
        if stored.lower() == wanted.lower():
            return _open(stored, manifest)
    places = " or ".join(map(str, roots()))
    raise ModelNotFoundError(f"Ollama has no {wanted} that we can read in {places}", param="model")


def _shortest_name(host: str, namespace: str, model: str, tag: str) -> str:
    """As `ollama ls` shows it."""
    if host.lower() not in OWN_HOSTS:
        return f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace.lower() == "library" else f"{namespace}/{model}:{tag}"


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for root in roots():
        for folder in MANIFEST_FOLDERS:
            paths = [root / folder]
            for _ in ("host", "namespace", "model", "tag"):
                paths = [child for path in paths for child in children(path)]
            for path in paths:
                if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises without permission)
                    found.setdefault(_shortest_name(*path.parts[-4:]), path)
    return found


def _open(name: str, path: Path) -> OllamaFiles:
    source = SCHEME + name
    blobs = path.parents[4] / "blobs"
    manifest, revision = _read_manifest(source, path)
    layers: dict[str, list[str]] = {}
    for layer in _layers_for_us(source, manifest, blobs):
        kind = layer.media_type.removeprefix(LAYER_TYPE).partition(";")[0]
        layers.setdefault(kind, []).append(_blob_name(source, layer.digest))
    if "adapter" in layers:
        raise UnsupportedModelError(f"{source} has a LoRA adapter, and text models take none here")
    if "tensor" in layers and "model" not in layers:
        raise UnsupportedModelError(f"{source} is stored for Ollama's MLX runner, and not as GGUF")
    if "model" not in layers:
        raise UnsupportedModelError(f"{source} has no weights here, as a cloud model has none")
    files = OllamaFiles(source, blobs, revision, layers)
    for blob in (*files.parts, *files.modelfile_blobs):
        if not os.access(blobs / blob, os.R_OK):
            raise CheckpointError(
                f"{source} has a layer that is missing or unreadable, {blob[:19]}; "
                f"run `ollama pull {name}`"
            )
    return files


def _layers_for_us(source: str, manifest: _Manifest, blobs: Path) -> list[_Layer]:
    """Only some runners' models were fetched. That for llama.cpp is plain GGUF, so it is best."""
    if not manifest.manifests:
        return manifest.layers or []
    ranks = {"llamacpp": 0, "mlx": 2}
    for entry in sorted(manifest.manifests, key=lambda entry: ranks.get(entry.runner, 1)):
        with contextlib.suppress(CheckpointError):
            if not entry.layers:
                entry, _ = _read_manifest(source, blobs / _blob_name(source, entry.digest))
            layers = entry.layers or []
            if all(os.access(blobs / _blob_name(source, each.digest), os.R_OK) for each in layers):
                return layers
    raise CheckpointError(f"{source} is not whole for any of its runners; pull it again")


def _read_manifest(source: str, path: Path) -> tuple[_Manifest, str]:
    """The manifest, and the start of its hash."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_MANIFEST_BYTES)
        return msgspec.json.decode(data, type=_Manifest), hashlib.sha256(data).hexdigest()[:12]
    except OSError as error:
        raise CheckpointError(f"{source} has an unreadable manifest: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{source} has a damaged manifest: {error}") from None


def _blob_name(source: str, digest: str) -> str:
    found = DIGEST.fullmatch(digest)
    if not found:
        raise CheckpointError(f"{source} has a damaged manifest: {digest[:80]!r} is no digest")
    return f"sha256-{found[1]}"
