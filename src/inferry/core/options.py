"""How one model is loaded."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from inferry.core import checks
from inferry.core.hub_names import parse_hub_name
from inferry.core.images import ImageDefaults
from inferry.core.paths import expand_home, resolve_model_path
from inferry.core.sampling import Sampling
from inferry.core.tool_formats import TOOL_FORMATS

QUANTS = ("q8", "q4", "q16", "f16", "f32")
KV_TYPES = ("q8", "q16", "f32")
NO_DRAFT = "none"
AS_STORED = "as stored"
DEFAULT_QUANT = "q8"  # For a decoder's float weights on the native backend.
BACKENDS = ("auto", "native", "onnx", "torch")
DEVICES = ("auto", "cpu", "cuda", "mps")
IN_MEMORY = "onnx:"  # Begins the source of a model that was given as bytes.
Sizes = Annotated[list[Annotated[int, msgspec.Meta(ge=1, le=2**16)]], msgspec.Meta(min_length=1)]
PART_OPTIONS = ("text_encoder", "text_encoder_2", "transformer", "vae")  # Each names a folder.
DEFAULT_PORT = 8642
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Buckets(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The shapes that batches are padded to, for a provider that compiles each shape."""

    batches: Sizes = msgspec.field(default_factory=lambda: [1, 8, 32])
    lengths: Sizes = msgspec.field(default_factory=lambda: [32, 128, 512])
    cached_shapes: Annotated[int, msgspec.Meta(ge=1, le=256)] = 4


class ModelOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Which model to load, and how."""

    source: str  # A hub name, an absolute path, or `IN_MEMORY` and a hash.
    quant: str | None = None
    kv: str | None = None  # How a decoder keeps keys and values. By default, as `quant` implies.
    draft: str | None = None  # Named as `source` is, or `NO_DRAFT`. By default, its own head.
    backend: str = "auto"
    device: str = "auto"
    context: int | None = None
    cache_tokens: int | None = None
    disk_cache: bool = True  # Whether long prompts are cached on disk too.
    threads: int | None = None
    tool_format: str = "auto"
    upscale: bool = True  # Whether a small image gets as many tiles as a large one.
    defaults: Sampling = Sampling()
    download: bool = True
    truncate: bool = False  # Whether a long input or image prompt is cut, unless a request says.
    accept_token_ids: bool = False  # For embeddings.
    onnx_file: str | None = None
    onnx_data: bytes | None = None
    onnx_providers: dict[str, dict[str, str]] = {}  # In order, each with its settings.
    onnx_buckets: Buckets | None = None
    text_encoder: str | None = None
    text_encoder_2: str | None = None
    transformer: str | None = None  # Or the UNet.
    vae: str | None = None
    staged: bool | None = None  # By default, where the whole pipeline does not fit.
    vae_tile: int = 1024  # A picture with more pixels than such a square is decoded in tiles.
    safety_checker: bool = True  # Whether a checkpoint's own is run.
    loras: dict[str, str] = {}  # From a name to a path.
    image_defaults: ImageDefaults = ImageDefaults()

    @property
    def draft_source(self) -> str | None:
        return None if self.draft == NO_DRAFT else self.draft

    @classmethod
    def of(
        cls, source: str | os.PathLike[str] | None, values: Mapping[str, Any], base: Path = Path()
    ) -> "ModelOptions":
        """Builds them from outside values, of which None means the default.

        A model that is given as `onnx_data` needs no source. The paths of parts, LoRAs and a draft
        model start at `base`.
        """
        given: dict[str, Any] = {}
        for name, value in values.items():
            if value is None:
                continue
            checks.one_of("a model option", name, _OPTION_NAMES)
            if name in PART_OPTIONS:
                given[name] = absolute(name, value, base)
            elif name == "draft":
                given[name] = locate_draft(value, base)
            elif name == "loras":
                given[name] = _lora_paths(name, value, base)
            elif name in _CHECKS:
                given[name] = _CHECKS[name](name, value)
            else:  # All the others are switches.
                given[name] = checks.record(name, value, bool)
        if source is None and "onnx_data" in given:
            digest = hashlib.sha256(given["onnx_data"]).hexdigest()
            return cls(source=IN_MEMORY + digest[:12], **given)
        return cls(source=locate(source), **given)


_OPTION_NAMES = [name for name in ModelOptions.__struct_fields__ if name != "source"]


def _lora_paths(name: str, value: object, base: Path) -> dict[str, str]:
    given = checks.record(name, value, dict[str, Any])
    paths = {lora: absolute(name, path, base) for lora, path in given.items()}
    for path in paths.values():
        if not os.path.exists(path):  # noqa: PTH110 (pathlib's raises for a long name)
            checks.refuse(name, "files or folders that exist", path)
    return paths


def _device(name: str, value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"cuda:[0-9]{1,2}", value.lower()):
        return value.lower()
    return checks.word(name, value, DEVICES)


def _providers(name: str, value: object) -> dict[str, dict[str, str]]:
    """From one name, a list of names, or a table from each name to its settings."""
    if not isinstance(value, Mapping):
        names = [value] if isinstance(value, str) else value
        return {provider: {} for provider in checks.record(name, names, list[str])}
    providers = {}
    for provider, settings in checks.record(name, value, dict[str, dict[str, Any]]).items():
        providers[provider] = {key: str(setting) for key, setting in settings.items()}
    return providers


def _buckets(name: str, value: object) -> Buckets | None:
    if value is False:
        return None
    if value is True:
        return Buckets()
    return checks.record(name, value, Buckets)


def _onnx_data(name: str, value: object) -> bytes:
    if not (isinstance(value, bytes) and 0 < len(value) < 2**31):
        checks.refuse(name, "the bytes of an ONNX file, below 2 GiB", value)
    return value


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "quant": partial(checks.word, choices=QUANTS),
    "kv": partial(checks.word, choices=KV_TYPES),
    "backend": partial(checks.word, choices=BACKENDS),
    "device": _device,
    "tool_format": partial(checks.word, choices=TOOL_FORMATS),
    "context": partial(checks.integer, low=2, high=2**24),
    "cache_tokens": partial(checks.integer, low=2, high=2**30),
    "threads": partial(checks.integer, low=1, high=1024),
    "defaults": lambda name, value: Sampling.of(checks.record(name, value, dict[str, Any])),
    "onnx_file": partial(checks.record, kind=str),
    "onnx_data": _onnx_data,
    "onnx_providers": _providers,
    "onnx_buckets": _buckets,
    "vae_tile": partial(checks.integer, low=8, high=2**16),
    "image_defaults": lambda name, value: ImageDefaults.of(
        checks.record(name, value, dict[str, Any])
    ),
}


def absolute(name: str, value: object, base: Path = Path()) -> str:
    """The absolute form of a path that starts at `base`."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        checks.refuse(name, "a path", value)
    return os.path.realpath(base / expand_home(text))


def locate_draft(draft: str | os.PathLike[str], base: Path = Path()) -> str:
    if isinstance(draft, str) and draft.lower() == NO_DRAFT:
        return NO_DRAFT
    if not isinstance(draft, str | os.PathLike):
        checks.refuse("draft", f"a hub name, a folder, a file or {NO_DRAFT!r}", draft)
    return locate(draft, base, option="draft")


def locate(
    source: str | os.PathLike[str] | None, base: Path = Path(), option: str = "model"
) -> str:
    """Makes a path absolute, so that it outlives a change of directory.

    A hub name gets its usual spelling.
    """
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        checks.refuse(option, "a hub name, a folder or a file", source)
    path = base / expand_home(text)
    is_file_name = "/" not in text and text.lower().endswith((".gguf", ".onnx"))
    spelled_as_path = isinstance(source, os.PathLike) or text.startswith((".", "~")) or is_file_name
    exists = os.path.exists(path)  # noqa: PTH110 (pathlib's raises for a name that is too long)
    if spelled_as_path or exists:
        return str(resolve_model_path(path))
    return str(parse_hub_name(text) or text)
