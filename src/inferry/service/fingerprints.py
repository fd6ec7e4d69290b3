"""A model's fingerprint: a hash of its files' bytes, and of the options that shape a reply.

It has no path or time in it, so it outlives a move or a touch. Batch outputs and OCR journals store
it, so a change to what it covers makes stored work run again. These functions read files: call
them in a thread.
"""

import contextlib
import hashlib
import json
import re
import time
import weakref
from pathlib import Path

import msgspec

from inferry.checkpoints import hub, kinds
from inferry.checkpoints.folder import CONFIG, TOKENIZER, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_files
from inferry.checkpoints.gguf.projectors import has_projector_nearby, projectors_beside
from inferry.checkpoints.manifest import needed_files
from inferry.checkpoints.onnx_file import OnnxFile
from inferry.checkpoints.stores.ollama import OllamaFiles
from inferry.core.errors import InferryError
from inferry.core.hub_names import parse_hub_name
from inferry.core.options import ModelOptions
from inferry.service.served_model import ServedModel
from inferry.system.digests import cached_digest
from inferry.system.files import real_path

_SHAPING_OPTIONS = ("quant", "kv", "truncate", "upscale", "tool_format")
_SHA256 = re.compile("[0-9a-f]{64}")

_last_seen: weakref.WeakKeyDictionary[ServedModel, str] = weakref.WeakKeyDictionary()


def fingerprint(options: ModelOptions, *, wait: bool = True) -> str | None:
    """That of the files as they are now. None for a model that is not wholly on this machine.

    Without `wait`, it is also None where a large file would have to be read.
    """
    if options.onnx_data:
        return _combine([hashlib.sha256(options.onnx_data).hexdigest()], options)
    is_from_store = not Path(options.source).is_absolute()
    digests = []
    for path in _files_of(options):
        digest = None
        blob = real_path(path).name.removeprefix("sha256-")
        if is_from_store and _SHA256.fullmatch(
            blob
        ):  # The hub and Ollama name files by their hash.
            digest = blob
        else:
            with contextlib.suppress(OSError, InferryError):
                digest = cached_digest(path, wait=wait)
        if digest is None:
            return None
        digests.append(digest)
    return _combine(digests, options) if digests else None


def served_fingerprint(model: ServedModel, *, wait: bool) -> str | None:
    """That of the weights which would answer now. A worker keeps those that it has loaded."""
    options = model.options
    worker = model.worker
    if worker and not parse_hub_name(options.source):
        started_at = time.time() - (time.monotonic() - worker.started_at)
        if _has_changed(options, since=started_at):
            # If we never saw the old files, this worker's results can pass for no other's.
            unknown = _combine([f"{worker.pid} {worker.started_at}"], options)
            return _last_seen.get(model, unknown)
    revision = worker and worker.info and worker.info.revision
    if revision and (name := parse_hub_name(options.source)):  # A pull may have moved its branch.
        options = msgspec.structs.replace(options, source=str(name._replace(revision=revision)))
    found = fingerprint(options, wait=wait)
    if found:
        _last_seen[model] = found
    return found


def _has_changed(options: ModelOptions, since: float) -> bool:
    try:
        return any(path.stat().st_ctime > since for path in _files_of(options))
    except OSError:
        return True


def _files_of(options: ModelOptions) -> list[Path]:
    """The files that a load reads, in a fixed order; or none, if it could not find them all."""
    try:
        checkpoint = hub.open_local(options.source)
        if checkpoint is None:
            return []
        names = _names_of(checkpoint, options)
        if not all(map(checkpoint.has, names)):
            return []
    except (OSError, InferryError):  # Its load will say what is wrong.
        return []
    return [checkpoint.folder / name for name in names]


def _names_of(checkpoint: Checkpoint, options: ModelOptions) -> list[str]:
    """Whatever else the folder holds, such as a run's own output, does not count."""
    if isinstance(checkpoint, OllamaFiles):
        return [*checkpoint.parts, *checkpoint.modelfile_blobs]
    if parts := gguf_files(checkpoint):
        return [*parts, *_projectors_of(checkpoint, parts)]
    if kinds.draws(checkpoint):  # No result of an image model is ever resumed.
        return []
    asks_for_onnx = options.backend == "onnx" or options.onnx_file or options.onnx_providers
    if checkpoint.has_safetensors and not asks_for_onnx:
        weights = checkpoint.weight_files()
    else:
        onnx = OnnxFile(checkpoint, options)
        weights = [onnx.name, *onnx.external_files]
    folder = checkpoint
    if checkpoint.file:  # Its listing has only that file.
        folder = Checkpoint(checkpoint.source, checkpoint.folder)
    small = {name for name in (CONFIG, TOKENIZER) if folder.has(name)}
    if CONFIG in small:
        small.update(needed_files(folder))
    return [*weights, *sorted(small)]


def _projectors_of(checkpoint: Checkpoint, parts: list[str]) -> list[str]:
    """All that may give a GGUF model its tower, since only a load can tell which of them fits."""
    if not has_projector_nearby(checkpoint, parts[0]):  # Then its header need not be read.
        return []
    return projectors_beside(GgufCheckpoint(checkpoint, parts))


def _combine(digests: list[str], options: ModelOptions) -> str:
    """Only options that were changed count, so adding an option leaves stored hashes alone."""
    defaults = msgspec.structs.asdict(options.defaults)
    shaping = {name: value for name, value in defaults.items() if value is not None}
    usual = ModelOptions(source=options.source)
    for name in _SHAPING_OPTIONS:
        if getattr(options, name) != getattr(usual, name):
            shaping[name] = getattr(options, name)
    return hashlib.sha256(json.dumps([digests, shaping], sort_keys=True).encode()).hexdigest()
