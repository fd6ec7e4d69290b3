"""How one model is loaded."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from inferry.core import checks
from inferry.core.sampling import Sampling

QUANTS = ("q8", "q4", "f16", "f32")
BACKENDS = ("auto", "native")
DEVICES = ("auto", "cpu")
TOOL_FORMATS = ("auto", "hermes", "llama3", "mistral")
DEFAULT_PORT = 8642
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class ModelOptions(msgspec.Struct, frozen=True, kw_only=True):
    source: str  # A hub name, or the absolute path of a folder.
    quant: str = "q8"
    backend: str = "auto"
    device: str = "auto"
    context: int | None = None
    cache_tokens: int | None = None
    threads: int | None = None
    tool_format: str = "auto"
    upscale: bool = True  # Whether a small image gets as many tiles as a large one.
    defaults: Sampling = Sampling()
    download: bool = True

    @classmethod
    def of(cls, source: str | os.PathLike[str], values: Mapping[str, Any]) -> "ModelOptions":
        """Builds the options from outside values, of which None means the default."""
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            checks.one_of("a model option", name, cls.__struct_fields__[1:])
            if name in _CHOICES:
                checks.one_of(name, value, _CHOICES[name])
            elif name in _RANGES:
                given[name] = checks.integer(name, value, *_RANGES[name])
            elif name == "defaults":
                given[name] = Sampling.of(checks.record(name, value, dict[str, Any]))
            else:
                given[name] = checks.record(name, value, bool)
        return cls(source=locate(source), **given)


_CHOICES = {"quant": QUANTS, "backend": BACKENDS, "device": DEVICES, "tool_format": TOOL_FORMATS}
_RANGES = {"context": (2, 2**24), "cache_tokens": (2, 2**30), "threads": (1, 1024)}


def locate(source: str | os.PathLike[str], base: Path = Path()) -> str:
    """Makes a path absolute, so that it outlives a change of directory. A hub name stays as is."""
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        checks.refuse("model", "a hub name or a folder", source)
    path = base / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for an unknown user)
    spelled_as_path = isinstance(source, os.PathLike) or text.startswith((".", "~"))
    exists = os.path.exists(path)  # noqa: PTH110 (pathlib's raises for a name that is too long)
    return str(path.resolve()) if spelled_as_path or exists else text
