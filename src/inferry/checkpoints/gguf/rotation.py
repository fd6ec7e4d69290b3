"""Prism ML's Hadamard rotation, with which Bonsai 2 stores its weights.

A rotation spreads a row's few large weights over the whole row, so that it survives a very low
precision. Whoever runs the file must rotate each such matrix's input in the same way.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from inferry.checkpoints.tensors import Rotation, Tensor
from inferry.core.errors import CheckpointError, UnsupportedModelError

PREFIX = "prism.hadamard."
SUPPORTED = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
    "block_size": tuple(2**power for power in range(4, 17)),
}
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
# The matrices that the format lets a file rotate.
MATRICES = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_gate_up_exps"
    r"|ffn_(gate|up|down)(_exps|_shexp)?))\.weight"
)


class _Settings(msgspec.Struct, frozen=True):
    """The keys under `PREFIX`."""

    version: int
    transform: str
    axis: str
    block_size: int
    sign_mode: str
    weight_names: list[str]
    inverse_weight_names: list[str] = []  # Embeddings, whose rows are rotated back once looked up.
    tied_output: bool = False  # Whether the rotated embedding is also the head.
    sign_widths: list[int] = []
    sign_values: list[Literal[-1, 1]] = []  # For each of those widths in turn.
    gdn_v_grouped: bool = False  # Whether `ssm_out` has transformers' order of heads.


def with_rotations(
    path: Path, metadata: Mapping[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A file's tensors, each with the rotation that the metadata gives it, if any."""
    settings = _read_settings(path, metadata)
    if settings is None:
        return tensors
    _check_names(path, settings, tensors)
    signs = _signs_by_width(path, settings)
    rotated = dict(tensors)
    for name in settings.weight_names + settings.inverse_weight_names:
        tensor = tensors[name]
        width = tensor.shape[-1]
        if width % settings.block_size:
            raise _damaged(path, f"blocks of {settings.block_size} do not fit the rows of {name}")
        if settings.sign_mode == "identity" and width not in signs:
            signs[width] = (1,) * width
        if width not in signs:
            raise _damaged(path, f"it has no signs for {name}, whose rows are {width} wide")
        order: tuple[int, ...] = ()
        if settings.gdn_v_grouped and name.endswith(".ssm_out.weight"):
            order = _grouped_order(path, metadata, width)
        rotated[name] = tensor._replace(rotation=Rotation(settings.block_size, signs[width], order))
    return rotated


def _read_settings(path: Path, metadata: Mapping[str, Any]) -> _Settings | None:
    fields = {
        key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)
    }
    if not fields:
        return None
    # A key that we do not know may well change the rotation.
    for name, value in fields.items():
        is_known = name in _Settings.__struct_fields__
        if not is_known or (name in SUPPORTED and value not in SUPPORTED[name]):
            raise UnsupportedModelError(
                f"{path} has {PREFIX}{name:.50} = {value!s:.50}, which is not supported"
            )
    try:
        return msgspec.convert(fields, _Settings)
    except msgspec.ValidationError as error:
        raise _damaged(path, str(error)) from None


def _check_names(path: Path, settings: _Settings, tensors: Mapping[str, Tensor]) -> None:
    unsupported = [name for name in settings.weight_names if not MATRICES.fullmatch(name)]
    unsupported += [name for name in settings.inverse_weight_names if name != EMBEDDING]
    if unsupported:
        raise UnsupportedModelError(
            f"{path} rotates the tensor {unsupported[0]!r:.100}, which is not supported"
        )
    if not settings.weight_names:
        raise _damaged(path, "weight_names is empty")
    for name in settings.weight_names + settings.inverse_weight_names:
        if name not in tensors or len(tensors[name].shape) < 2:
            raise _damaged(path, f"the file has no matrix {name!r:.100}")
    is_tied = EMBEDDING in settings.inverse_weight_names and HEAD not in tensors
    if settings.tied_output != is_tied or (settings.version == 2) != is_tied:
        raise _damaged(
            path, "version 2, tied_output and a head tied to a rotated embedding must go together"
        )


def _signs_by_width(path: Path, settings: _Settings) -> dict[int, tuple[int, ...]]:
    if settings.sign_mode == "identity":
        return {}
    signs: dict[int, tuple[int, ...]] = {}
    start = 0
    for width in settings.sign_widths:
        if width <= 0 or width in signs:
            raise _damaged(path, f"sign_widths has a wrong or repeated width, {width}")
        signs[width] = tuple(settings.sign_values[start : start + width])
        start += width
    if start != len(settings.sign_values):
        raise _damaged(path, f"it has {len(settings.sign_values)} signs for {start} columns")
    return signs


def _grouped_order(path: Path, metadata: Mapping[str, Any], width: int) -> tuple[int, ...]:
    """Brings each key head's value heads together. In GGUF's order the key heads take turns."""
    architecture = metadata.get("general.architecture")
    keys = metadata.get(f"{architecture}.ssm.group_count")
    values = metadata.get(f"{architecture}.ssm.time_step_rank")
    if (
        type(keys) is not int
        or type(values) is not int
        or not 0 < keys <= values <= width
        or values % keys
        or width % values
    ):
        raise _damaged(path, f"gdn_v_grouped needs value heads that fit rows of {width}")
    columns = np.arange(width).reshape(values // keys, keys, -1)
    return tuple(columns.swapaxes(0, 1).flatten().tolist())


def _damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} has a damaged rotation (prism.hadamard): {problem}")
