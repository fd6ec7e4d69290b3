"""klein's blocks over natively packed layers, arranged so that the products take the time.

diffusers' own would convert every product's input and output, and write each intermediate value of
all tokens to fresh memory. Here the tokens stay float32, and go through a few hundred at a time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from inferry.backends.torch.diffusion.layers import NativeLinear, row_chunks

Rotary = tuple[torch.Tensor, torch.Tensor]  # Cosines and sines, each twice in a row.
QUERIES_AT_ONCE = 384


def speed_up(transformer: Any, dtype: torch.dtype) -> None:
    """Replaces each block's `forward`, if all of the blocks' linear layers are natively packed."""
    doubles = transformer.transformer_blocks
    singles = transformer.single_transformer_blocks
    for block in (*doubles, *singles):
        for layer in block.modules():
            if hasattr(layer, "in_features") and not isinstance(layer, NativeLinear):
                return
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    attention_dtype = dtype if dtype == torch.bfloat16 and has_bfloat16 else torch.float32
    for block in doubles:
        block.forward = partial(_double_stream, block, attention_dtype)
    for block in singles:
        block.forward = partial(_single_stream, block, attention_dtype)
    # The blocks now give float32, and the layers after them take the model's own type.
    transformer.norm_out.register_forward_pre_hook(lambda _, x: (x[0].to(dtype), *x[1:]))


class _Attention:
    """One block's attention. It gathers queries, keys and values, some tokens at a time."""

    def __init__(self, layer: Any, rotary: Rotary, dtype: torch.dtype) -> None:
        self._rotations = torch.complex(*(each[:, None, ::2].float() for each in rotary))
        shape = (layer.heads, len(self._rotations), layer.head_dim)
        self._stored = [torch.empty(shape, dtype=dtype) for _ in range(3)]

    def add(self, first: int, qkv: Sequence[torch.Tensor], norms: Sequence[Any]) -> None:
        """Stores the tokens from `first` on, with their queries and keys normed and rotated."""
        size = self._stored[0].shape[2]
        tokens = slice(first, first + len(qkv[0]))
        heads = [each.unflatten(1, (-1, size)) for each in qkv]
        gains = (size**-0.5, 1)  # The queries take softmax's scale too.
        for x, norm, gain in zip(heads[:2], norms, gains, strict=True):
            lengths = torch.linalg.vector_norm(x, dim=2, keepdim=True)
            x.mul_((lengths.square() / size + norm.eps).rsqrt()).mul_(norm.weight.float() * gain)
            torch.view_as_complex(x.unflatten(2, (-1, 2))).mul_(self._rotations[tokens])
        for stored, x in zip(self._stored, heads, strict=True):
            stored[:, tokens] = x.transpose(0, 1)

    def result(self) -> torch.Tensor:
        """The attended values of all tokens, as [token][head][dimension]."""
        queries, keys, values = self._stored
        if queries.dtype == torch.float32:
            attend = functional.scaled_dot_product_attention
            return attend(queries[None], keys[None], values[None], scale=1.0)[0].transpose(0, 1)
        # PyTorch's own attention does not use the processor's bfloat16 products.
        for head_queries, head_keys, head_values in zip(queries, keys, values, strict=True):
            head_keys -= head_keys.mean(0)  # Softmax is the same, and the scores round less.
            for some in head_queries.split(QUERIES_AT_ONCE):
                torch.mm(functional.linear(some, head_keys).softmax(1), head_values, out=some)
        return queries.transpose(0, 1)


def _modulated(norm: Any, x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> Any:
    return functional.layer_norm(x, x.shape[1:], 1 + scale, shift, norm.eps)


def _swiglu(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    gate, up = x.chunk(2, 1)
    return torch.mul(functional.silu(gate, inplace=True), up, out=out)


def _single_stream(
    block: Any,
    attention_dtype: torch.dtype,
    hidden_states: torch.Tensor,
    temb_mod: torch.Tensor,
    image_rotary_emb: Rotary,
    **_: Any,
) -> torch.Tensor:
    """A single-stream block, whose attention and MLP share one input and one output layer."""
    layer = block.attn
    x = hidden_states[0].float()
    shift, scale, gate = temb_mod[0].float().chunk(3)
    attention = _Attention(layer, image_rotary_emb, attention_dtype)
    width = layer.inner_dim
    chunks = row_chunks(len(x))
    kept = []  # For each chunk, the output layer's input: the attention's part, then the MLP's.
    for rows in chunks:
        wide = layer.to_qkv_mlp_proj(_modulated(block.norm, x[rows], shift, scale))
        attention.add(rows.start, wide[:, : 3 * width].chunk(3, 1), (layer.norm_q, layer.norm_k))
        joined = wide.new_empty(len(wide), layer.to_out.in_features)
        _swiglu(wide[:, 3 * width :], joined[:, width:])
        kept.append(joined)
        del wide  # The next one takes its memory.
    attended = attention.result()
    for rows, joined in zip(chunks, kept, strict=True):
        joined[:, :width].unflatten(1, attended.shape[1:]).copy_(attended[rows])
        x[rows].addcmul_(layer.to_out(joined), gate)
    return x[None]


def _double_stream(
    block: Any,
    attention_dtype: torch.dtype,
    hidden_states: torch.Tensor,
    encoder_hidden_states: torch.Tensor,
    temb_mod_img: torch.Tensor,
    temb_mod_txt: torch.Tensor,
    image_rotary_emb: Rotary,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A double-stream block, in which text and image have their own layers and attend together."""
    layer = block.attn
    text = encoder_hidden_states[0].float()
    image = hidden_states[0].float()
    attention = _Attention(layer, image_rotary_emb, attention_dtype)
    # Each is a shift, a scale and a gate for the attention, and then the same for the MLP.
    text_mod = temb_mod_txt[0].float().chunk(6)
    image_mod = temb_mod_img[0].float().chunk(6)

    def project(x: Any, first: int, mod: Any, norm: Any, linears: Any, norms: Any) -> None:
        shift, scale = mod[:2]
        for rows in row_chunks(len(x)):
            normed = _modulated(norm, x[rows], shift, scale)
            attention.add(first + rows.start, [linear(normed) for linear in linears], norms)

    def finish(x: Any, attended: Any, mod: Any, to_out: Any, norm: Any, mlp: Any) -> None:
        attention_gate, shift, scale, mlp_gate = mod[2:]
        for rows in row_chunks(len(x)):
            x[rows].addcmul_(to_out(attended[rows].flatten(1).float()), attention_gate)
            hidden = _swiglu(mlp.linear_in(_modulated(norm, x[rows], shift, scale)))
            x[rows].addcmul_(mlp.linear_out(hidden), mlp_gate)

    linears = (layer.add_q_proj, layer.add_k_proj, layer.add_v_proj)
    project(
        text, 0, text_mod, block.norm1_context, linears, (layer.norm_added_q, layer.norm_added_k)
    )
    linears = (layer.to_q, layer.to_k, layer.to_v)
    project(image, len(text), image_mod, block.norm1, linears, (layer.norm_q, layer.norm_k))
    of_text, of_image = attention.result().split([len(text), len(image)])
    finish(text, of_text, text_mod, layer.to_add_out, block.norm2_context, block.ff_context)
    finish(image, of_image, image_mod, layer.to_out[0], block.norm2, block.ff)
    return text[None], image[None]
