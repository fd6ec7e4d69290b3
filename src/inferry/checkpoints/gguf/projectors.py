"""The GGUF file with a model's vision tower, which llama.cpp calls its projector or `mmproj`."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.gguf.files import gguf_names, models_among

MARK = "mmproj"  # It is somewhere in such a file's name.
# Those of the decoders whose towers we run, each with the token that stands for an image.
IMAGE_TOKENS = {
    "llama": "<image>",
    "qwen35": "<|image_pad|>",
    "qwen35moe": "<|image_pad|>",
    "qwen3vl": "<|image_pad|>",
    "qwen3vlmoe": "<|image_pad|>",
}
PREFERRED_TYPES = ("f16", "bf16", "q8_0", "f32")  # Floats serve every `--quant`.
WORDS_OF_ANY_FILE = {MARK, "model", "gguf", *PREFERRED_TYPES}


def is_named_as_projector(name: str) -> bool:
    return MARK in PurePosixPath(name).name.lower()


def projectors_for(model: GgufCheckpoint, names: Iterable[str]) -> list[str]:
    """Those of these files that may have a model's tower, the likeliest first.

    That is the one whose name has the most words of the model's. A folder may hold many models, so
    a file whose name is more like another model's is not among them.
    """
    names = gguf_names(names)
    projectors = [name for name in names if is_named_as_projector(name)]
    if not (projectors and may_have_tower(model)):
        return []
    own_words = _words(str(model.file))
    others = [_words(name) for name in models_among(names)]

    def is_anothers(name: str) -> bool:
        words = _words(name)
        return any(len(words & other) > len(words & own_words) for other in others)

    def unlikeness(name: str) -> tuple[int, int, int, str]:
        words = _words(name)
        return -len(words & own_words), len(words - own_words), _rank_of_type(name), name

    return sorted((name for name in projectors if not is_anothers(name)), key=unlikeness)


def projectors_beside(model: GgufCheckpoint) -> list[str]:
    """As `projectors_for`, among the files on this machine."""
    return projectors_for(model, _names_near(model, str(model.file)))


def has_projector_nearby(checkpoint: Checkpoint, model_file: str) -> bool:
    """Whether `projectors_beside` could find any. It goes by the files' names alone."""
    return any(map(is_named_as_projector, _names_near(checkpoint, model_file)))


def may_have_tower(model: GgufCheckpoint) -> bool:
    """Whether a model was made to see, with a tower that we run."""
    token = IMAGE_TOKENS.get(model.architecture)
    return token is not None and token in model.read_vocabulary(("merges", "scores")).tokens


def _names_near(checkpoint: Checkpoint, model_file: str) -> set[str]:
    """The GGUF files of a whole repository, or else of the model's own folder."""
    folder = checkpoint.folder
    paths = folder.glob("**/*") if checkpoint.revision else (folder / model_file).parent.glob("*")
    names = gguf_names(path.relative_to(folder).as_posix() for path in paths)
    return {name for name in names if os.path.isfile(folder / name)}  # noqa: PTH113 (pathlib's raises without permission)


def _all_words(name: str) -> list[str]:
    """A version such as 3.5 stays in one piece."""
    return re.split(r"[-/ ]|\.(?!\d)", name.lower())


def _words(name: str) -> set[str]:
    return set(_all_words(name)) - WORDS_OF_ANY_FILE


def _rank_of_type(name: str) -> int:
    words = _all_words(name)
    ranks = (rank for rank, kind in enumerate(PREFERRED_TYPES) if kind in words)
    return next(ranks, len(PREFERRED_TYPES))
