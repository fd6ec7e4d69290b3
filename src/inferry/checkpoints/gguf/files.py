"""Which of a checkpoint's GGUF files are the model."""

import re

from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InvalidRequestError, ModelNotFoundError, UnsupportedModelError

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
COMPANION = re.compile(r"mmproj|imatrix", re.IGNORECASE)
UNSUPPORTED = re.compile(r"(?<![a-z0-9])(IQ\d_[A-Z]+|[MN][XV]FP4|I2_S)(?![a-z0-9])", re.IGNORECASE)
# Where none is named. A model that is published in one or two bits was trained so.
PREFERRED = ("Q4_K_M", "Q2_0", "PQ2_0", "Q1_0", "TQ2_0", "Q4_0", "Q8_0")


def gguf_files(checkpoint: Checkpoint) -> list[str]:
    """All the parts of one model; or none, where the checkpoint has other weights to use."""
    names = {name for name in checkpoint.listing if name.lower().endswith(".gguf")}
    if not checkpoint.variant and (not names or checkpoint.has_safetensors):
        return []
    firsts = {SPLIT.sub(r"-00001-of-\2", name) for name in names}
    first = _choose(
        checkpoint, sorted(name for name in firsts if checkpoint.file or not COMPANION.search(name))
    )
    if not checkpoint.has(first) and (found := UNSUPPORTED.search(first)):  # Spares its download.
        raise UnsupportedModelError(f"{first} has the type {found[0]}, which is not supported")
    if not (split := SPLIT.search(first)):
        return [first]
    return [
        SPLIT.sub(f"-{part:05}-of-{split[2]}", first)
        for part in range(1, max(1, int(split[2])) + 1)
    ]


def _choose(checkpoint: Checkpoint, firsts: list[str]) -> str:
    variant, listed = checkpoint.variant, ", ".join(firsts) or "none"
    if len(firsts) == 1 and not variant:
        return firsts[0]
    for wanted in [variant] if variant else PREFERRED:
        # Q2_K is not Q2_K_L; but Q1_0_g128 is Q1_0.
        for end in (r"(-\d{5}-of-\d{5})?(\.gguf)?$", r"([-./]|_g\d)"):
            pattern = re.compile(
                rf"(^|[-./]|(?<!Q\d)(?<!_K)_){re.escape(wanted)}{end}", re.IGNORECASE
            )
            if len(found := [name for name in firsts if pattern.search(name)]) == 1:
                return found[0]
            if found:
                raise _several(checkpoint, found)
    if variant:
        raise ModelNotFoundError(
            f"{checkpoint.source} matches no GGUF file; there are: {listed}", param="model"
        )
    raise _several(checkpoint, firsts)


def _several(checkpoint: Checkpoint, names: list[str]) -> InvalidRequestError:
    how = "by its path" if checkpoint.revision is None else "as MODEL:QUANT or MODEL:FILE"
    return InvalidRequestError(
        f"{checkpoint.source} has several GGUF files; name one {how}: {', '.join(names)}",
        param="model",
    )
