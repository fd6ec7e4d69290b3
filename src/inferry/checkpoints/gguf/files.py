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
    first_parts = {SPLIT.sub(r"-00001-of-\2", name) for name in names}
    models = sorted(name for name in first_parts if checkpoint.file or not COMPANION.search(name))
    first = _choose(checkpoint, models)
    unsupported = UNSUPPORTED.search(first)
    if unsupported and not checkpoint.has(first):  # Refusing it now spares its download.
        raise UnsupportedModelError(
            f"{first} has the type {unsupported[0]}, which is not supported"
        )
    split = SPLIT.search(first)
    if not split:
        return [first]
    count = max(1, int(split[2]))
    return [SPLIT.sub(f"-{part:05}-of-{split[2]}", first) for part in range(1, count + 1)]


def _matching(names: list[str], variant: str) -> list[str]:
    """The names that end with this variant, or else those that have it as a whole word."""
    # Q2_K is not Q2_K_L; but Q1_0_g128 is Q1_0.
    word_start = r"(^|[-./]|(?<!Q\d)(?<!_K)_)"
    name_end = r"(-\d{5}-of-\d{5})?(\.gguf)?$"
    word_end = r"([-./]|_g\d)"
    for end in (name_end, word_end):
        pattern = re.compile(word_start + re.escape(variant) + end, re.IGNORECASE)
        found = [name for name in names if pattern.search(name)]
        if found:
            return found
    return []


def _choose(checkpoint: Checkpoint, models: list[str]) -> str:
    """One of these models, each of which is named by its first part."""
    variant = checkpoint.variant
    if len(models) == 1 and not variant:
        return models[0]
    variants = (variant,) if variant else PREFERRED
    for candidate in variants:
        found = _matching(models, candidate)
        if len(found) == 1:
            return found[0]
        if found:
            raise _ambiguous(checkpoint, found)
    if variant:
        listed = ", ".join(models) or "none"
        raise ModelNotFoundError(
            f"{checkpoint.source} matches no GGUF file; there are: {listed}", param="model"
        )
    raise _ambiguous(checkpoint, models)


def _ambiguous(checkpoint: Checkpoint, names: list[str]) -> InvalidRequestError:
    how = "by its path" if checkpoint.revision is None else "as MODEL:QUANT or MODEL:FILE"
    return InvalidRequestError(
        f"{checkpoint.source} has several GGUF files; name one {how}: {', '.join(names)}",
        param="model",
    )
