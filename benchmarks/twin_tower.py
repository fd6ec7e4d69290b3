"""An `mmproj` file with the shape of Qwen3.5 0.8B's vision tower, and random weights."""

from pathlib import Path

import gguf
import numpy as np

LAYERS, WIDTH, MLP_WIDTH, HEADS = 12, 768, 3072, 12
PATCH_SIDE, TABLE_SIDE = 16, 48
IN_EACH_LAYER = {
    "attn_qkv": (3 * WIDTH, WIDTH),
    "attn_out": (WIDTH, WIDTH),
    "ffn_up": (MLP_WIDTH, WIDTH),
    "ffn_down": (WIDTH, MLP_WIDTH),
}


def write(path: Path, kind: str, token_width: int) -> None:
    """`kind` is the type of its matrices, as the peer's converter names it."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_projection_dim(token_width)
    writer.add_vision_image_size(TABLE_SIDE * PATCH_SIDE)
    writer.add_vision_patch_size(PATCH_SIDE)
    writer.add_vision_spatial_merge_size(2)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(MLP_WIDTH)
    writer.add_vision_block_count(LAYERS)
    writer.add_vision_head_count(HEADS)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)

    rng = np.random.default_rng(0)
    matrix_type = gguf.GGMLQuantizationType[kind.upper()]

    def random(*shape: int) -> np.ndarray:
        return 0.02 * rng.standard_normal(shape, np.float32)

    def add_linear(name: str, shape: tuple[int, int]) -> None:
        values = gguf.quantize(random(*shape), matrix_type)
        writer.add_tensor(f"{name}.weight", values, raw_dtype=matrix_type)
        writer.add_tensor(f"{name}.bias", random(shape[0]))

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", 1 + random(WIDTH))
        writer.add_tensor(f"{name}.bias", random(WIDTH))

    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        kernel = random(WIDTH, 3, PATCH_SIDE, PATCH_SIDE)
        writer.add_tensor(name, kernel.astype(np.float16 if kind == "f16" else np.float32))
    writer.add_tensor("v.patch_embd.bias", random(WIDTH))
    writer.add_tensor("v.position_embd.weight", random(TABLE_SIDE**2, WIDTH))
    for layer in range(LAYERS):
        add_norm(f"v.blk.{layer}.ln1")
        add_norm(f"v.blk.{layer}.ln2")
        for name, shape in IN_EACH_LAYER.items():
            add_linear(f"v.blk.{layer}.{name}", shape)
    add_norm("v.post_ln")
    add_linear("mm.0", (4 * WIDTH, 4 * WIDTH))
    add_linear("mm.2", (token_width, 4 * WIDTH))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
