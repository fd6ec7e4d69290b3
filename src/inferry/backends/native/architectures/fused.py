"""Projections that a file stores as one tensor, and a trace names one by one."""

from collections.abc import Mapping

from inferry.checkpoints.tensors import Tensor
from inferry.core.errors import CheckpointError


def split_module(tensors: dict[str, Tensor], fused: str, parts: Mapping[str, int]) -> None:
    """Replaces a module's weight and bias, if they are there, by so many rows for each part."""
    for parameter in ("weight", "bias"):
        tensor = tensors.pop(f"{fused}.{parameter}", None)
        if tensor is None:
            continue
        if tensor.shape[:1] != (sum(parts.values()),):
            raise CheckpointError(
                f"{tensor.path} has {fused}.{parameter} in the shape {tensor.shape}, "
                f"and its configuration implies {sum(parts.values())} rows"
            )
        start = 0
        for module, rows in parts.items():
            tensors[f"{module}.{parameter}"] = tensor.rows(start, start + rows)
            start += rows
