"""GGUF files that hold only a model's prediction head, and lie beside that model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_names

PREFIX = "mtp-"
ARCHITECTURES = ("qwen35", "qwen35moe")  # Those whose heads we run.


def is_named_as_head(name: str) -> bool:
    return _file_name(name).startswith(PREFIX)


def is_only_a_head(checkpoint: Checkpoint) -> bool:
    if not isinstance(checkpoint, GgufCheckpoint):
        return False
    return _has_head(checkpoint) and not any(
        name.startswith("blk.0.") for name in checkpoint.tensors
    )


def heads_for(model: GgufCheckpoint, names: Iterable[str]) -> list[str]:
    """Those of these files that may be the head that a model lacks, the likeliest first.

    That is the one whose name has the most words of the model's, and then one of 8 bits.
    """
    if model.architecture not in ARCHITECTURES or _has_head(model):
        return []

    def unlikeness(name: str) -> tuple[int, bool, str]:
        words = _words(name)
        return -len(words & _words(model.path.name)), "q8_0" not in words, name

    heads = [name for name in gguf_names(names) if is_named_as_head(name)]
    return sorted(heads, key=unlikeness)


def heads_beside(model: GgufCheckpoint) -> list[str]:
    """As `heads_for`, among the files on this machine. A repository may keep them in a folder."""
    patterns = ["**/*"] if model.revision else ["*", "[Mm][Tt][Pp]/*"]
    folder = model.folder if model.revision else model.path.parent
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return heads_for(model, (path.relative_to(model.folder).as_posix() for path in paths))


def _has_head(model: GgufCheckpoint) -> bool:
    return any(".nextn." in name for name in model.tensors)


def _words(name: str) -> set[str]:
    return set(re.split("[-.]", _file_name(name)))


def _file_name(name: str) -> str:
    return PurePosixPath(name).name.lower()
