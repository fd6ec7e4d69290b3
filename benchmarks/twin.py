"""GGUF files with the shapes of published models and random weights, for the peer's quantizer."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

QWEN3, LFM2, GEMMA3 = "Qwen3-1.7B-twin", "LFM2-1.2B-twin", "Gemma-3-1B-twin"

Shapes = dict[str, tuple[int, ...]]


class Twin(NamedTuple):
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: str  # One of the peer's, which is padded to the size below.
    vocab_size: int
    # Writes the family's own metadata, and gives the shapes of a layer's tensors by its number.
    describe: Callable[["Twin", gguf.GGUFWriter], Callable[[int], Shapes]]
    final_norm: str = "output_norm"

    def mlp(self) -> Shapes:
        return {
            "attn_norm": (self.width,),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.mlp_width, self.width),
            "ffn_up": (self.mlp_width, self.width),
            "ffn_down": (self.width, self.mlp_width),
        }

    def attention(self) -> Shapes:
        return {
            "attn_q": (self.heads * self.head_size, self.width),
            "attn_k": (self.kv_heads * self.head_size, self.width),
            "attn_v": (self.kv_heads * self.head_size, self.width),
            "attn_output": (self.width, self.heads * self.head_size),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
        }


def _qwen3(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    writer.add_head_count_kv(twin.kv_heads)
    return lambda layer: twin.attention() | twin.mlp()


def _gemma3(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    writer.add_head_count_kv(twin.kv_heads)
    writer.add_sliding_window(512)
    norms = {"post_attention_norm": (twin.width,), "post_ffw_norm": (twin.width,)}
    return lambda layer: twin.attention() | twin.mlp() | norms


def _lfm2(twin: Twin, writer: gguf.GGUFWriter) -> Callable[[int], Shapes]:
    attending = (2, 5, 8, 10, 12, 14)
    writer.add_head_count_kv([twin.kv_heads if n in attending else 0 for n in range(twin.layers)])
    writer.add_shortconv_l_cache(3)
    convolution = {
        "shortconv.in_proj": (3 * twin.width, twin.width),
        "shortconv.conv": (twin.width, 3),
        "shortconv.out_proj": (twin.width, twin.width),
    }
    return lambda layer: (twin.attention() if layer in attending else convolution) | twin.mlp()


TWINS = {
    QWEN3: Twin("qwen3", 28, 2048, 6144, 16, 8, 128, "qwen2", 151936, _qwen3),
    LFM2: Twin("lfm2", 16, 2048, 8192, 32, 8, 64, "gpt-2", 65536, _lfm2, "token_embd_norm"),
    GEMMA3: Twin("gemma3", 26, 1152, 6912, 4, 1, 256, "qwen2", 262144, _gemma3),
}


def write(twin: Twin, path: Path, vocabularies: Path) -> None:
    """`vocabularies` is the peer's folder of GGUF files that have only a tokenizer."""
    writer = gguf.GGUFWriter(path, twin.architecture)
    _add_tokenizer(writer, vocabularies / f"ggml-vocab-{twin.vocabulary}.gguf", twin.vocab_size)
    writer.add_block_count(twin.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(twin.width)
    writer.add_feed_forward_length(twin.mlp_width)
    writer.add_head_count(twin.heads)
    writer.add_key_length(twin.head_size)
    writer.add_value_length(twin.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    shapes_of = twin.describe(twin, writer)

    rng = np.random.default_rng(0)
    made: dict[str, np.ndarray] = {}  # All layers have the same values, which spares memory.

    def add(prefix: str, name: str, shape: tuple[int, ...]) -> None:
        if len(shape) == 1:
            made[name] = np.ones(shape, np.float32)
        elif name not in made:
            dtype = np.float32 if name == "shortconv.conv" else np.float16
            made[name] = (0.02 * rng.standard_normal(shape, np.float32)).astype(dtype)
        writer.add_tensor(f"{prefix}{name}.weight", made[name])

    add("", "token_embd", (twin.vocab_size, twin.width))
    add("", twin.final_norm, (twin.width,))
    for layer in range(twin.layers):
        for name, shape in shapes_of(layer).items():
            add(f"blk.{layer}.", name, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, size: int) -> None:
    for name, field in gguf.GGUFReader(source).fields.items():
        if not name.startswith("tokenizer."):
            continue
        value = field.contents()
        if name == "tokenizer.ggml.tokens":
            value += [f"[PAD{token}]" for token in range(len(value), size)]
        elif name == "tokenizer.ggml.token_type":
            value += [int(gguf.TokenType.UNUSED)] * (size - len(value))
        writer.add_key_value(name, value, *field.types[:2])
