"""From the tensors of Qwen3.5's files, which each tool stores in its own way, to its trace's."""

import re

import numpy as np

from inferry.backends.native.architectures.fused import split_module
from inferry.backends.native.graph import DeltaHeads, Heads
from inferry.backends.native.panels import Floats
from inferry.checkpoints.tensors import Tensor, stack
from inferry.core.errors import CheckpointError

GGUF_MODULES = {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.attn_qkv": "model.layers.{}.linear_attn.in_proj_qkv",
    "blk.{}.attn_gate": "model.layers.{}.linear_attn.in_proj_z",
    "blk.{}.ssm_beta": "model.layers.{}.linear_attn.in_proj_b",
    "blk.{}.ssm_alpha": "model.layers.{}.linear_attn.in_proj_a",
    "blk.{}.ssm_conv1d": "model.layers.{}.linear_attn.conv1d",
    "blk.{}.ssm_norm": "model.layers.{}.linear_attn.norm",
    "blk.{}.ssm_out": "model.layers.{}.linear_attn.out_proj",
    "blk.{}.ssm": "model.layers.{}.linear_attn",  # For the names that `unfuse_delta_net` gives.
}
DRAFT_HEAD = re.compile(r"(^|\.)mtp\.")
QUERIES = re.compile(r"(.+\.self_attn)\.q_proj\.(weight|bias)")


def arrange(tensors: dict[str, Tensor], heads: Heads, *, from_gguf: bool) -> dict[str, Tensor]:
    """Gives transformers' tensors, but for two.

    Attention's gate is a module of its own, `gate_proj`, and `A` is -exp(`A_log`), as in GGUF.
    """
    norms_have_one = from_gguf or _is_from_mlx(tensors)
    arranged = {}
    for name, tensor in tensors.items():
        if DRAFT_HEAD.search(name):
            continue
        if queries := QUERIES.fullmatch(name):
            gate_name = f"{queries[1]}.gate_proj.{queries[2]}"
            arranged[name], arranged[gate_name] = _queries_and_gates(name, tensor, heads)
        elif name.endswith(".A_log"):
            arranged[name.removesuffix("_log")] = tensor.mapped(_negative_exp)
        elif norms_have_one and _adds_one(name):
            arranged[name] = tensor.mapped(lambda gain: gain - 1)
        else:
            arranged[name] = tensor
    return arranged


def without_blocks(tensors: dict[str, Tensor], numbers: range) -> dict[str, Tensor]:
    """A GGUF file's tensors, less those of some layers."""
    kept = {}
    for name, tensor in tensors.items():
        in_layer = re.match(r"blk\.(\d{1,9})\.", name)
        if not (in_layer and int(in_layer[1]) in numbers):
            kept[name] = tensor
    return kept


def unfuse_delta_net(tensors: dict[str, Tensor], block: str, heads: DeltaHeads) -> None:
    """Newer GGUF files join the matrices that read the same input, and older ones do not."""
    gate_rows = heads.values * heads.value_size
    inputs = {f"{block}.attn_qkv": heads.input_width, f"{block}.attn_gate": gate_rows}
    split_module(tensors, f"{block}.attn_qkv_gate", inputs)
    rates = {f"{block}.ssm_beta": heads.values, f"{block}.ssm_alpha": heads.values}
    split_module(tensors, f"{block}.ssm_beta_alpha", rates)
    for stored, name in {"ssm_a": "ssm.A", "ssm_dt.bias": "ssm.dt_bias"}.items():
        if f"{block}.{stored}" in tensors:
            tensors[f"{block}.{name}"] = tensors.pop(f"{block}.{stored}")


def unfuse_attention(tensors: dict[str, Tensor], block: str, heads: Heads) -> None:
    """In a layer with attention, `attn_qkv` is the converter's `--fuse-qkv`."""
    parts = {
        f"{block}.attn_q": 2 * heads.queries * heads.size,
        f"{block}.attn_k": heads.key_values * heads.size,
        f"{block}.attn_v": heads.key_values * heads.size,
    }
    split_module(tensors, f"{block}.attn_qkv", parts)


def _queries_and_gates(name: str, tensor: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """Each head has the rows of its query, and then those of its gate."""
    rows = 2 * heads.queries * heads.size
    if tensor.shape[:1] != (rows,):
        raise CheckpointError(
            f"{tensor.path} has {name} in the shape {tensor.shape}, "
            f"and its configuration implies {rows} rows"
        )
    runs = [tensor.rows(start, start + heads.size) for start in range(0, rows, heads.size)]
    return stack(runs[0::2]), stack(runs[1::2])


def _is_from_mlx(tensors: dict[str, Tensor]) -> bool:
    """MLX adds the 1 to the norms as it moves the convolutions' axes. Nothing else records it."""
    return any(
        name.endswith("conv1d.weight") and tensor.shape[2:] == (1,)
        for name, tensor in tensors.items()
    )


def _adds_one(name: str) -> bool:
    return name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")


def _negative_exp(logarithms: Floats) -> Floats:
    with np.errstate(over="ignore"):  # The reader refuses what is not finite.
        return -np.exp(logarithms)
