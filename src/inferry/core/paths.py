"""Paths as people write them."""

import os
import re
from pathlib import Path

WEIGHT_SUFFIXES = (".gguf", ".onnx", ".safetensors")
# In the name of each part of a split GGUF file: its number, and how many there are.
PART_NUMBER = re.compile(r"-(\d{5})(-of-)(\d{5})(?=\.gguf$)", re.IGNORECASE)
MAX_LINKS = 40


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. A tilde that names no user stays in the name, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def part_name(name: str, number: int) -> str:
    """The name of another part of the same split file. A whole file has only its own."""
    return PART_NUMBER.sub(rf"-{number:05}\g<2>\g<3>", name)


def resolve_model_path(path: Path) -> Path:
    """The absolute path of a model, with links followed only as far as its name is kept.

    A cache links `model.gguf` to a blob that is named by its hash. The model's other parts, or its
    configuration, then lie beside the link and not beside the blob.
    """
    real = Path(os.path.realpath(path))
    if os.path.isdir(real):  # noqa: PTH112 (pathlib's raises for a name that is too long)
        return real
    nearest_first = _link_chain(path)
    for keeps_name in (_lies_with_other_parts, _is_named_as_weights):
        for step in reversed(nearest_first):
            if keeps_name(step):
                return step
    return real


def _link_chain(path: Path) -> list[Path]:
    """The path, then where it leads if it is a link, and so on."""
    chain = []
    for _ in range(MAX_LINKS):
        path = Path(os.path.realpath(path.parent)) / path.name
        chain.append(path)
        if not os.path.islink(path):  # noqa: PTH114 (as above)
            break
        path = path.parent / path.readlink()
    return chain


def _lies_with_other_parts(path: Path) -> bool:
    split = PART_NUMBER.search(path.name)
    if not split:
        return False
    numbers = range(1, int(split[3]) + 1)
    return all(os.path.lexists(path.with_name(part_name(path.name, each))) for each in numbers)


def _is_named_as_weights(path: Path) -> bool:
    return path.name.lower().endswith(WEIGHT_SUFFIXES)
