"""What decides the bytes of a native model's cache, as one hash."""

import hashlib
import platform
import sys
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from inferry import _native
from inferry.backends.native import machine
from inferry.checkpoints.folder import Checkpoint
from inferry.core.options import ModelOptions
from inferry.system import host

# An option counts unless it is listed here, so a new one can cost a hit but give no wrong one.
# What the first four change is in the fingerprint, the precision and the traced model.
NEUTRAL_OPTIONS = (
    "source",
    "quant",
    "kv",
    "context",
    "backend",
    "device",
    "cache_tokens",
    "threads",
    "draft",
    "tool_format",
    "upscale",
    "defaults",
    "download",
    "truncate",
)
# They also say how weights are decoded, and how a tile's pixels are normalized.
CONFIGURATION_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
# The Python that reads weights and pixels, records ops, and names blocks.
COMPUTING_PACKAGES = ("backends/native", "checkpoints", "media", "engine/cache")


def cache_identity(checkpoint: Checkpoint, options: ModelOptions, *backend_facts: object) -> str:
    """The backend adds its weights' fingerprint, its traced model, its precision and its layout."""
    values = msgspec.structs.asdict(options)
    facts = [
        backend_facts,
        {name: value for name, value in values.items() if name not in NEUTRAL_OPTIONS},
        [checkpoint.read_text(name) for name in CONFIGURATION_FILES if checkpoint.has(name)],
        # The fastest instruction set packs the weights, whichever one then runs.
        [machine.instruction_set(), machine.fastest(), host.processor_name()],
        # Rotary frequencies and tables come from these libraries' mathematics.
        [np.__version__, platform.libc_ver(), sys.platform],
        _code_digest(),
    ]
    # `ascii` makes any path or text fit for hashing, even one that is not valid Unicode.
    plain = msgspec.to_builtins(facts, enc_hook=repr, order="deterministic")
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """Changes with the kernels and the code around them, without a version to remember."""
    package = Path(__file__).parents[2]
    paths = [Path(_native.__file__)]
    for name in COMPUTING_PACKAGES:
        paths += sorted((package / name).rglob("*.py"))
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
