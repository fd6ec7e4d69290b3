"""The many ways in which Qwen3.5 is stored, and its published shapes."""

import json
import random
import re

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import inferry
from inferry.backends.native import architectures
from inferry.backends.native.cache_plan import CachePlan
from inferry.backends.native.graph import Graph
from inferry.backends.native.panels import F32
from inferry.backends.native.precision import PRECISIONS
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tensors import Tensor, Tensors
from tests.support import gguf_files, low_bit, twins
from tests.support.families import FAMILIES
from tests.support.heads import SMALL
from tests.support.in_process import native_logits

TOKENS = random.Random(0).choices(range(600), k=100)


def error_of(path, twin):
    return np.abs(native_logits(path, TOKENS) - twins.reference_logits(twin, TOKENS)).max()


def save_as_published(folder, twin, tensors, **fields):
    """Its text model is `twin`'s, with these tensors."""
    text = json.loads((twin / "config.json").read_text())
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    config["tie_word_embeddings"] = text.pop("tie_word_embeddings")
    config["architectures"] = [
        text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    ]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | fields))
    twins.make_tokenizer().save_pretrained(folder)
    whole = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(whole, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"},
        {"layer_types": ["full_attention", "linear_attention", "linear_attention"]},
        {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2, "partial_rotary_factor": 0.5},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 1],
                "mrope_interleaved": True,
            }
        },
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_settings_are_followed(tmp_path, fields):
    twin = FAMILIES["qwen3_5"].save(tmp_path, **fields)
    assert error_of(twin, twin) < 1e-3


@pytest.mark.parametrize("stacked", [True, False])
def test_the_published_layout_with_its_draft_head(tmp_path, stacked):
    twin = FAMILIES["qwen3_5_moe"].save(tmp_path / "twin")
    tensors = {
        "mtp.fc.weight": torch.zeros(3, 3),
        "mtp.layers.0.self_attn.q_proj.weight": torch.zeros(3, 3),
        "model.visual.merger.norm.weight": torch.zeros(3),
    }
    for name, tensor in twins.reference(twin).state_dict().items():
        name = name.replace("model.", "model.language_model.")
        block, _, module = name.partition(".experts.")
        if stacked or not module:
            tensors[name] = tensor
            continue
        parts = ["down"] if module == "down_proj" else ["gate", "up"]
        for number, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{block}.experts.{number}.{part}_proj.weight"] = rows
    assert error_of(save_as_published(tmp_path / "whole", twin, tensors), twin) < 1e-3


def as_mlx_modules(name, weight):
    """Views of a weight, by the names that mlx-lm gives them."""
    name = "language_model." + name
    block, _, module = name.partition(".experts.")
    if module:
        parts = ["down"] if module == "down_proj" else ["gate", "up"]
        names = [f"{block}.switch_mlp.{part}_proj.weight" for part in parts]
        return dict(zip(names, weight.chunk(len(parts), 1), strict=True))
    if "conv1d" in name:
        return {name: weight.movedim(2, 1)}
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return {name: weight + 1}
    return {name: weight}


@pytest.mark.parametrize(
    ("family", "bits"), [("qwen3_5", None), ("qwen3_5", 4), ("qwen3_5_moe", 4)]
)
def test_mlx(tmp_path, family, bits):
    tensors, settings = {}, {"bits": bits, "group_size": 64}

    def store(model):
        for key, weight in model.state_dict().items():
            for name, values in as_mlx_modules(key, weight).items():
                if not bits or values.dim() == 1 or "conv1d" in name:
                    tensors[name] = values
                    continue
                module = name.removesuffix(".weight")
                if module.endswith("gate"):  # mlx-lm gives the routers more bits.
                    settings[module] = {"bits": 8, "group_size": 64}
                own_bits = settings.get(module, settings)["bits"]
                stored, rounded = low_bit.mlx_layer(module, values, own_bits, 64, torch.float16)
                tensors.update(stored)
                values.copy_(rounded)

    # Every expert is chosen, because rounding would turn a quantized router's close calls.
    fields = SMALL | {"initializer_range": 0.05, "num_experts_per_tok": 7}
    twin = FAMILIES[family].save(tmp_path / "twin", edit=store, **fields)
    folder = save_as_published(tmp_path / "mlx", twin, tensors, quantization=bits and settings)
    error = low_bit.relative_error(
        native_logits(folder, TOKENS), twins.reference_logits(twin, TOKENS)
    )
    assert error < (gguf_files.ROUNDED_ACTIVATIONS if bits else 1e-4)


def fuse(writer, block, fused, parts, axis=0):
    for parameter in ("weight", "bias"):
        names = [f"blk.{block}.{part}.{parameter}" for part in parts]
        if names[0] in writer.tensors[0]:
            arrays = [gguf_files.floats_of(writer.tensors[0].pop(name)) for name in names]
            writer.add_tensor(f"blk.{block}.{fused}.{parameter}", np.concatenate(arrays, axis))


def save_gguf(folder, change, family="qwen3_5", **fields):
    return gguf_files.save(folder, family, "F32", change=change, **SMALL | fields)


def test_gguf_with_fused_tensors_and_a_draft_head(tmp_path):
    def change(writer):
        fuse(writer, 0, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
        fuse(writer, 0, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
        fuse(writer, 1, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
        fuse(writer, 1, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], axis=1)
        writer.add_block_count(3)
        writer.add_nextn_predict_layers(1)
        # The list of layers overrules the interval.
        writer.add_full_attention_interval(4)
        writer.add_array("qwen35moe.attention.recurrent_layers", [True, False, False])
        for name in ("attn_q", "nextn.eh_proj"):
            writer.add_tensor(f"blk.2.{name}.weight", np.zeros((32, 32), np.float32))

    assert error_of(*save_gguf(tmp_path, change, "qwen3_5_moe", attention_bias=True)) < 1e-3


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("ssm.group_count", 4, "4 key heads cannot serve 6 value heads"),
        ("ssm.group_count", 3, "in_proj_qkv.weight in the shape"),
        ("ssm.state_size", 0, "linear_key_head_dim"),
        ("ssm.conv_kernel", 3, "conv1d.weight in the shape"),
        ("attention.head_count", 8, "q_proj.weight in the shape"),
        ("full_attention_interval", 0, "full_attention_interval"),
        ("full_attention_interval", 1, "attn_qkv.weight in the shape"),
        ("attention.recurrent_layers", [True], "an entry for each layer"),
        ("nextn_predict_layers", 2, "no valid number of layers"),
        ("attention.scale", 0.5, "attention.scale"),
    ],
)
def test_inconsistent_gguf_settings_name_the_file(tmp_path, key, value, words):
    def change(writer):
        writer.add_key_value(f"qwen35.{key}", value, gguf.GGUFValueType.get_type(value))

    path, _ = save_gguf(tmp_path, change)
    with pytest.raises(inferry.InferryError, match=f"{re.escape(str(path))}.*{words}"):
        native_logits(path, TOKENS)


def described(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return architectures.read_decoder(Checkpoint(str(folder), folder))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "qwen4_exp"}, "'qwen4_exp'"),
        ({"model_type": "qwen4"}, "'qwen4'"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type sigmoid"),
        ({"linear_conv_kernel_dim": 17}, "convolution over 17"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, fields, words):
    config = twins.SHAPE | {"model_type": "qwen3_5_moe_text", "vocab_size": 600, "head_dim": 32}
    with pytest.raises(inferry.UnsupportedModelError, match=words):
        described(tmp_path, **config | fields)


def shape(layers, width, heads, key_value_heads, value_heads, **fields):
    return fields | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "linear_num_value_heads": value_heads,
    }


PUBLISHED = {  # With the mebibytes of a state.
    "0.8B": ("qwen3_5_text", shape(24, 1024, 8, 2, 16, intermediate_size=3584), 19),
    "4B": ("qwen3_5_text", shape(32, 2560, 16, 4, 32, intermediate_size=9216), 50),
    "27B": ("qwen3_5_text", shape(64, 5120, 24, 4, 48, intermediate_size=17408), 150),
    "35B-A3B": ("qwen3_5_moe_text", shape(40, 2048, 16, 2, 32), 63),
}


def cache_layout_of(folder, model_type, fields):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    unread = {
        name: Tensor(folder, tuple(weight.shape), "F32", F32, None)
        for name, weight in weights.items()
    }
    model = described(folder, **config.to_dict())
    graph = Graph(Tensors("model", model.arrange_tensors(unread)), PRECISIONS["q8"])
    model.trace(graph)
    assert not graph.tensors.unexpected()
    return CachePlan(graph.layer_caches).layout


@pytest.mark.parametrize("size", PUBLISHED)
def test_the_published_shapes_fill_their_pages(tmp_path, size):
    model_type, fields, state_mebibytes = PUBLISHED[size]
    layout = cache_layout_of(tmp_path, model_type, fields)
    taken = {group.kind: group.pages_per_block * layout.page_bytes for group in layout.groups}
    attention_layers = fields["num_hidden_layers"] // 4
    keys_and_values = layout.block_size * attention_layers * fields["num_key_value_heads"] * 1024
    assert state_mebibytes <= taken["recurrent"] / 2**20 < 1.1 * state_mebibytes
    assert keys_and_values <= taken["full"] < 1.1 * keys_and_values
