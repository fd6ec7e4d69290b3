"""A GGUF file with the shape of Qwen3-1.7B and random weights, for the peer's quantizer."""

from pathlib import Path

import gguf
import numpy as np

NAME = "Qwen3-1.7B-twin"
WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS, HEAD = 2048, 6144, 28, 16, 8, 128
MATRICES = {
    "attn_q": (HEADS * HEAD, WIDTH),
    "attn_k": (KV_HEADS * HEAD, WIDTH),
    "attn_v": (KV_HEADS * HEAD, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}
NORMS = {"attn_norm": WIDTH, "ffn_norm": WIDTH, "attn_q_norm": HEAD, "attn_k_norm": HEAD}


def write(path: Path, vocabulary: Path) -> None:
    """`vocabulary` is a GGUF file with Qwen's tokenizer."""
    writer, fields = gguf.GGUFWriter(path, "qwen3"), gguf.GGUFReader(vocabulary).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_block_count(LAYERS)
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)

    def random(*shape: int) -> np.ndarray:
        return (0.02 * rng.standard_normal(shape, np.float32)).astype(np.float16)

    rng, tokens = np.random.default_rng(0), len(fields["tokenizer.ggml.tokens"].data)
    layer = {name: random(*shape) for name, shape in MATRICES.items()}
    layer |= {name: np.ones(size, np.float32) for name, size in NORMS.items()}
    writer.add_tensor("token_embd.weight", random(tokens, WIDTH))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for index in range(LAYERS):
        for name, values in layer.items():
            writer.add_tensor(f"blk.{index}.{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
