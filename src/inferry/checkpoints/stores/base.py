"""What the stores have in common."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from inferry.checkpoints.folder import CONFIG, DIFFUSION_FILES, Checkpoint
from inferry.checkpoints.gguf.files import gguf_files, gguf_names, models_among, parts_of
from inferry.core.errors import InferryError
from inferry.core.paths import PART_NUMBER

QUANT_AT_END = re.compile(
    r"(?<![a-z0-9])(UD-)?([IPT]{0,2}Q\d\w{0,9}|BF16|FP?16|F32|MXFP4\w{0,4})$", re.IGNORECASE
)


class FoundModel(msgspec.Struct, frozen=True):
    """One model that lies on this machine."""

    source: str  # What loads it.
    name: str  # What its store calls it.
    size: int = 0  # Of its weights, if they are in another program's store.
    problem: str | None = None  # Why it cannot run, where its store's own records tell.
    options: dict[str, str] = {}  # Those that `inferry pull` was given for it.


def variants_in(folder: Checkpoint) -> Iterator[tuple[str, list[str]]]:
    """The models in a repository's folder: for each, what follows the repository's name, and its
    files of weights. That is nothing for safetensors or ONNX, and such as `:Q4_K_M` for GGUF.
    """
    listing = folder.listing
    weights = [name for name in listing if name.endswith((".safetensors", ".onnx"))]
    is_described = CONFIG in listing or not listing.isdisjoint(DIFFUSION_FILES)
    if weights and is_described:
        yield "", weights
    names = gguf_names(listing)
    for first in models_among(names):
        if names.issuperset(parts_of(first)):
            yield f":{_shortest_variant(folder, first)}", parts_of(first)


def _shortest_variant(folder: Checkpoint, file: str) -> str:
    """The file's quantization if that picks it, and otherwise its name."""
    quant = QUANT_AT_END.search(PART_NUMBER.sub("", file)[: -len(".gguf")])
    if not quant:
        return file
    picked = Checkpoint(folder.source, folder.folder, folder.revision)
    picked.listing = folder.listing
    picked.variant = quant[0]
    try:
        return quant[0] if gguf_files(picked) == parts_of(file) else file
    except InferryError:
        return file


def children(folder: Path) -> list[Path]:
    """What a folder holds, but for hidden files. A store may be absent, or another user's."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []
