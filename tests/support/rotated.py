"""GGUF twins whose weights are rotated, as Bonsai 2's are."""

import re

import gguf
import numpy as np

from tests.support import gguf_files

BLOCK = 64
SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
# The DeltaNet's rates and the routers are left as they are.
ROTATED = re.compile(
    r"(output|blk.\d+.(attn_(?!.*norm)\w+|ssm_out|ffn_(?!norm|gate_inp)\w+)).weight"
)


def rotate(rows, signs):
    bits = np.arange(BLOCK)
    matrix = (-1.0) ** np.bitwise_count(bits[:, None] & bits) / np.sqrt(BLOCK)
    return ((rows * signs).reshape(-1, BLOCK) @ matrix).reshape(rows.shape).astype(np.float32)


def save(folder, family, *, signed=True, grouped=True, tied=False, **settings):
    """Gives the file, and a twin that is not rotated. `settings` overrule the file's own."""
    rng, signs = np.random.default_rng(0), {}

    def change(writer):
        tensors = writer.tensors[0]
        names = [name for name in tensors if ROTATED.fullmatch(name)]
        for name in [*names, "token_embd.weight"]:
            rows = gguf_files.floats_of(tensors[name])
            width = rows.shape[-1]
            if width not in signs:
                signs[width] = rng.choice([-1, 1] if signed else [1], width).tolist()
            if grouped and "ssm_out" in name:  # Three value heads for each of two key heads.
                rows = rows.reshape(len(rows), 3, 2, -1).swapaxes(1, 2).reshape(rows.shape)
            tensors[name].tensor = rotate(rows, signs[width])
        own = {
            "version": 2 if tied else 1,
            "tied_output": tied,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "block_size": BLOCK,
            "sign_mode": "explicit" if signed else "identity",
            "sign_widths": list(signs) if signed else None,
            "sign_values": [each for run in signs.values() for each in run] if signed else None,
            "weight_names": names,
            "inverse_weight_names": ["token_embd.weight"],
            "gdn_v_grouped": grouped,
        }
        for key, value in (own | settings).items():
            if type(value) is int:
                writer.add_uint32(f"prism.hadamard.{key}", value)
            elif value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                writer.add_key_value(f"prism.hadamard.{key}", value, kind)

    fields = SHAPE | DELTA_NET | EXPERTS | {"tie_word_embeddings": tied}
    return gguf_files.save(folder, family, "F32", change=change, **fields)


CASES = {
    "version 1": {"family": "qwen3_5"},
    "a tied head": {"family": "qwen3_5", "tied": True},
    "experts, with no signs or grouping": {
        "family": "qwen3_5_moe",
        "signed": False,
        "grouped": False,
    },
    "Llama": {"family": "llama", "grouped": False},
}
