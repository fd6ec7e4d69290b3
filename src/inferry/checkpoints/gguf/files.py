"""Which of a checkpoint's GGUF files are the model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from inferry.checkpoints import file_kinds
from inferry.checkpoints.folder import DIFFUSION_FILES, Checkpoint
from inferry.core.errors import InvalidRequestError, ModelNotFoundError
from inferry.core.paths import PART_NUMBER, part_name

# Where none is named. A model that is published in one or two bits was trained so.
PREFERRED = (
    "Q4_K_M", "Q2_0", "PQ2_0", "Q1_0", "TQ2_0", "Q4_0", "Q8_0",
    "Q4_K_XL", "Q4_K_S", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "BF16", "F16",
)  # fmt: skip

# Sidecars are the GGUF files beside a model that are none themselves: a vision projector, the
# importance matrix that it was quantized with, or a head that drafts tokens for it.
_DRAFT = r"(mtp|eagle3|dflash|dspark)"
SIDECAR = re.compile(
    rf"mmproj|(^|/)(imatrix[^/]*$|{_DRAFT}[-_./])|^(?!.*q\d).*imatrix\.gguf$", re.IGNORECASE
)
# Elsewhere in a name, such a word may also mark a model that has the head, or used the matrix.
MAYBE_SIDECAR = re.compile(rf"(?<![a-z0-9])(imatrix|{_DRAFT})(?![a-z0-9])", re.IGNORECASE)
NEVER_A_MODEL = re.compile("mmproj|imatrix", re.IGNORECASE)
DYNAMIC = re.compile(r"(?<![a-z0-9])UD-", re.IGNORECASE)  # Unsloth's own mixes of types.


def gguf_names(names: Iterable[str]) -> set[str]:
    """Those that are named as GGUF files. macOS keeps a file's attributes in one that has `._`."""
    return {
        name
        for name in names
        if name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith("._")
    }


def gguf_files(checkpoint: Checkpoint) -> list[str]:
    """All the parts of one model; or none, where the checkpoint has other weights to use."""
    if checkpoint.parts:
        return checkpoint.parts
    if checkpoint.file:
        return parts_of(checkpoint.file) if checkpoint.file_kind == file_kinds.GGUF else []
    names = gguf_names(checkpoint.listing) | checkpoint.published
    is_diffusion = not checkpoint.listing.isdisjoint(DIFFUSION_FILES)
    has_other_weights = checkpoint.has_safetensors or is_diffusion
    if not checkpoint.variant and (not names or has_other_weights):
        return []
    return parts_of(_choose(checkpoint, names))


def parts_of(name: str) -> list[str]:
    """The names of a file's parts, in order, from any one of them."""
    split = PART_NUMBER.search(name)
    if not split:
        return [name]
    return [part_name(name, number) for number in range(1, max(1, int(split[3])) + 1)]


def models_among(names: set[str]) -> list[str]:
    """The files that are no sidecars, each named by its first part."""
    return sorted({part_name(name, 1) for name in names if not SIDECAR.search(name)})


def _choose(checkpoint: Checkpoint, names: set[str]) -> str:
    """The first part of the model that the variant names, or else of the default one."""
    variant = checkpoint.variant
    if variant in names:
        return part_name(variant, 1)
    models = models_among(names) or _models_named_like_heads(checkpoint, names)
    candidates = models
    if not MAYBE_SIDECAR.search(variant):
        candidates = [name for name in models if not MAYBE_SIDECAR.search(name)] or models
    found = _matching(candidates, variant) if variant else _preferred(candidates)
    if not found:
        raise _no_match(checkpoint, models)
    found = [name for name in found if not DYNAMIC.search(name)] or found
    if not _are_copies(found):
        how = "by its path" if checkpoint.revision is None else "as MODEL:QUANT or MODEL:FILE"
        raise InvalidRequestError(
            f"{checkpoint.source} has several GGUF files; name one {how}: {', '.join(found)}",
            param="model",
        )
    return _best_copy(checkpoint, found, names)


def _models_named_like_heads(checkpoint: Checkpoint, names: set[str]) -> list[str]:
    """A model's own name may begin as a head's does, as MTP-7B's would.

    In the hub's cache, though, a head may be all that is left of a repository with another name.
    """
    if checkpoint.revision and not SIDECAR.search(checkpoint.source):
        return []
    return sorted({part_name(name, 1) for name in names if not NEVER_A_MODEL.search(name)})


def _preferred(names: list[str]) -> list[str]:
    """The names of the first preferred variant that there is, or else all of them."""
    for variant in PREFERRED:
        if found := _matching(names, variant):
            return found
    return names


def _matching(names: list[str], variant: str) -> list[str]:
    """The names that end with this variant, or else those that have it as a whole word."""
    # Q2_K is not Q2_K_L; but Q1_0_g128 is Q1_0, and MXFP4_MOE is MXFP4.
    word_start = r"(^|[-./]|(?<!Q\d)(?<!_K)_)"
    name_end = r"(-\d{5}-of-\d{5})?(\.gguf)?$"
    word_end = r"([-./]|_g\d|_moe)"
    word = re.escape(part_name(variant, 1))
    for end in (name_end, word_end):
        pattern = re.compile(word_start + word + end, re.IGNORECASE)
        found = [name for name in names if pattern.search(name)]
        if found:
            return found
    return []


def _are_copies(models: list[str]) -> bool:
    """Whether these are one model, which is published both whole and in parts."""
    stems = {PART_NUMBER.sub("", PurePosixPath(name).name).lower() for name in models}
    part_counts = {len(parts_of(name)) for name in models}
    return len(stems) == 1 and len(part_counts) == len(models)


def _best_copy(checkpoint: Checkpoint, copies: list[str], names: set[str]) -> str:
    """The copy that is here already, or else the complete one with the fewest parts."""

    def cost(copy: str) -> tuple[bool, bool, int]:
        parts = parts_of(copy)
        must_be_fetched = not all(checkpoint.has(part) for part in parts)
        lacks_parts = not names.issuperset(parts)
        return must_be_fetched, lacks_parts, len(parts)

    return min(copies, key=cost)


def _no_match(checkpoint: Checkpoint, models: list[str]) -> ModelNotFoundError:
    if models:
        message = f"matches no GGUF file; there are: {', '.join(models)}"
    elif checkpoint.variant:
        message = f"matches no GGUF file, and there are none; leave out :{checkpoint.variant}"
    else:
        message = "has no model, only GGUF files that go with one"
    return ModelNotFoundError(f"{checkpoint.source} {message}", param="model")
