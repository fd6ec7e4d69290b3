"""Finds the reader for a checkpoint's weights."""

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.safetensors_files import list_tensors
from inferry.checkpoints.tensors import Tensors


def open_tensors(checkpoint: Checkpoint) -> Tensors:
    return Tensors(checkpoint.source, list_tensors(checkpoint.weight_paths()))
