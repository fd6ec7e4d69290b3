"""Families as they are published: their real shapes, their spellings and their low-bit files."""

import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import inferry
from inferry.backends.choice import open_model
from inferry.backends.native import architectures, panels
from inferry.backends.native.graph import Graph
from inferry.backends.native.precision import PRECISIONS
from inferry.checkpoints import readers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tensors import Tensor, Tensors
from inferry.core.options import ModelOptions
from tests.support import gguf_files, low_bit, twins
from tests.support.families import FAMILIES
from tests.support.in_process import native_logits

TOKENS = random.Random(0).choices(range(600), k=150)
SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
GEMMA4 = {"model_type": "gemma4_text", "final_logit_softcapping": 30.0, "global_head_dim": 512}
LARGE_GEMMA4 = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "sliding_window": 1024,
}
E2B = GEMMA4 | {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
EXPERTS = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
PHI4_MINI = {
    "model_type": "phi3",
    "vocab_size": 200064,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "sliding_window": 262144,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
}
# The values of SIZE_KEYS, the other fields, and how many layers keep keys and values.
SHAPES = {
    "Gemma 4 E2B": ((35, 1536, 6144, 8, 1), E2B, 15),
    "Gemma 4 E4B": ((42, 2560, 10240, 8, 2), GEMMA4 | {"num_kv_shared_layers": 18}, 24),
    "Gemma 4 26B": (
        (30, 2816, 2112, 16, 8),
        LARGE_GEMMA4 | EXPERTS | {"enable_moe_block": True, "num_global_key_value_heads": 2},
        30,
    ),
    "Gemma 4 31B": (
        (60, 5376, 21504, 32, 16),
        LARGE_GEMMA4 | {"num_global_key_value_heads": 4},
        60,
    ),
    "gpt-oss 20B": (
        (24, 2880, 2880, 64, 8),
        {"model_type": "gpt_oss", "num_local_experts": 32},
        24,
    ),
    "Phi-4-mini": ((32, 3072, 8192, 24, 8), PHI4_MINI, 32),
    "Ministral 3 8B": ((34, 4096, 14336, 32, 8), {"model_type": "ministral3"}, 34),
}


@pytest.mark.parametrize(("sizes", "fields", "caches"), SHAPES.values(), ids=SHAPES)
def test_a_real_shape_traces_and_uses_every_tensor(tmp_path, monkeypatch, sizes, fields, caches):
    """transformers says which tensors there are, with no memory for their values."""
    config = dict(zip(SIZE_KEYS, sizes, strict=True)) | fields
    whole = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": whole.vocab_size} | config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(whole)
    stored = {
        name: Tensor(tmp_path, tuple(weight.shape), "F32", panels.F32, read=None)
        for name, weight in model.state_dict().items()
    }
    monkeypatch.setattr(readers, "open_tensors", lambda checkpoint: Tensors("", stored))
    checkpoint = Checkpoint(str(tmp_path), tmp_path)
    decoder = architectures.read_decoder(checkpoint)
    graph = Graph(decoder.open_tensors(checkpoint), PRECISIONS["q8"])
    decoder.trace(graph)
    assert graph.tensors.unexpected() == []
    assert len(graph.layer_caches) == caches


def error_of(folder, twin):
    return np.abs(native_logits(folder, TOKENS) - twins.reference_logits(twin, TOKENS)).max()


def rewrite(folder, without=(), **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_gemma4s_published_keys(tmp_path, family):
    """The number of global heads counts only where keys serve as values."""
    folder = FAMILIES[family].save(tmp_path)
    rewrite(folder, ["per_layer_config"], global_head_dim=96, num_global_key_value_heads=1)
    assert error_of(folder, folder) < 1e-3


def test_gemma4_with_more_sharing_biases_and_keys_as_values(tmp_path):
    fields = {"attention_k_eq_v": True, "attention_bias": True, "num_kv_shared_layers": 10}
    layers = {"num_hidden_layers": 12, "layer_types": ["sliding_attention", "full_attention"] * 6}
    folder = FAMILIES["gemma4"].save(tmp_path, **fields | layers)
    twins.reference(folder)
    rewrite(folder, ["num_kv_shared_layers"], kv_sharing_modes=["store"] * 2 + ["reuse"] * 10)
    assert error_of(folder, folder) < 1e-3


def test_gemma4_with_heads_of_their_real_size(tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1}
    folder = FAMILIES["gemma4"].save(tmp_path, head_dim=256, global_head_dim=512, **heads)
    assert error_of(folder, folder) < 1e-3
    logits = native_logits(folder, TOKENS, quant="f16")  # Its cache has 16 bits too.
    assert low_bit.relative_error(logits, twins.reference_logits(folder, TOKENS)) < 0.01


def test_gemma4s_unified_size(tmp_path):
    fields = FAMILIES["gemma4_moe"].fields
    own = ("num_hidden_layers", "layer_types", "attention_k_eq_v", "num_global_key_value_heads")
    shape = {key: fields[key] for key in own} | {"head_dim": 8, "global_head_dim": 16}
    folder = twins.save(tmp_path, "gemma4_unified_text", sliding_window=70, **shape)
    assert error_of(folder, folder) < 1e-3


def test_gemma4s_gguf_may_have_keys_that_no_layer_uses(tmp_path):
    def add_unused(writer):
        writer.add_tensor("blk.3.attn_k.weight", np.ones((128, 256), np.float32))
        writer.add_tensor("blk.3.attn_v.weight", np.ones((128, 256), np.float32))
        writer.add_tensor("blk.3.attn_k_norm.weight", np.ones(64, np.float32))

    assert error_of(*gguf_files.save(tmp_path, "gemma4", "F32", change=add_unused)) < 1e-3


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_a_gguf_file_with_fused_queries_keys_and_values(tmp_path, family):
    def fuse(writer):
        tensors = writer.tensors[0]
        for parameter in ("weight", "bias"):
            parts = [tensors.pop(f"blk.0.attn_{part}.{parameter}").tensor for part in "qkv"]
            writer.add_tensor(f"blk.0.attn_qkv.{parameter}", np.concatenate(parts).view(np.float32))

    path, twin = gguf_files.save(tmp_path, family, "F32", change=fuse, attention_bias=True)
    assert error_of(path, twin) < 1e-3


GRANITE4 = FAMILIES["granite"].fields | {
    "layer_types": ["full_attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 100,
    "mamba_n_heads": 4,
}


@pytest.mark.parametrize("positions", ["rope", "nope"])
def test_granite4s_dense_sizes(tmp_path, positions):
    folder = twins.save(tmp_path, "granitemoehybrid", position_embedding_type=positions, **GRANITE4)
    rewrite(folder, layer_types=["attention"] * 2)
    assert error_of(folder, folder) < 1e-3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layer_types": ["mamba", "attention"]}, "layers of the type mamba"),
        ({"layer_types": None}, "layers of the type mamba"),
        ({"num_local_experts": 4}, "experts"),
    ],
)
def test_granite4s_hybrids_are_left_to_torch(tmp_path, fields, words):
    rewrite(twins.save(tmp_path, "granitemoehybrid", **GRANITE4), **fields)
    with pytest.raises(inferry.UnsupportedModelError, match=words):
        native_logits(tmp_path, TOKENS)


def test_a_gguf_file_may_list_equal_sizes_for_each_layer(tmp_path):
    """Granite 4.0's files list their key-value heads."""

    def list_sizes(writer):
        for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
            size = writer.kv_data[0].pop(f"granite.{key}").value
            writer.add_array(f"granite.{key}", [size, size])

    assert error_of(*gguf_files.save(tmp_path, "granite", "F32", change=list_sizes)) < 1e-3


def test_torch_may_be_asked_for_where_only_transformers_reads_the_configuration(tmp_path):
    """A size that is left out has a default there."""
    rewrite(FAMILIES["granitemoe"].save(tmp_path), ["intermediate_size"])
    _, choice = open_model(ModelOptions(source=str(tmp_path), backend="torch"), id)
    assert choice.backend == "torch"
    with pytest.raises(inferry.CheckpointError, match="intermediate_size"):
        native_logits(tmp_path, TOKENS)


def test_mistrals_usual_number_of_heads_may_be_left_out(tmp_path):
    folder = twins.save(tmp_path, "mistral", num_attention_heads=32, head_dim=4, hidden_size=64)
    rewrite(folder, ["num_attention_heads"])
    assert error_of(folder, folder) < 1e-3


def test_a_text_model_under_the_type_of_a_multimodal_one(tmp_path):
    folder = FAMILIES["qwen3_5"].save(tmp_path)
    twins.reference(folder)
    rewrite(folder, model_type="qwen3_5")
    assert error_of(folder, folder) < 1e-3


def test_a_fused_tensor_with_too_many_rows_is_named(tmp_path):
    folder = FAMILIES["phi3"].save(tmp_path)
    rewrite(folder, num_key_value_heads=1)
    with pytest.raises(inferry.CheckpointError, match=r"qkv_proj.weight in the shape \(160, 80\)"):
        native_logits(folder, TOKENS)


def save_low_bit(folder, family, store, **config):
    """A twin whose tensors `store` codes, and one with the same values as floats."""
    family, tensors = FAMILIES[family], {}
    fields = gguf_files.SHAPE | family.wide_fields | {"initializer_range": 0.05}
    # A token takes all the experts, so that no rounding changes a choice.
    for key in ("top_k_experts", "num_experts_per_tok"):
        if key in family.fields and "num_experts" in family.fields:
            fields[key] = family.fields["num_experts"]

    def store_all(model):
        weights = model.state_dict()
        if model.config.tie_word_embeddings:
            del weights["lm_head.weight"]
        for name, weight in weights.items():
            tensors.update(store(name, weight) or {name: weight.clone()})

    twin = family.save(folder / "twin", edit=store_all, **fields)
    coded = family.save(folder / "coded", **fields)
    safetensors.torch.save_file(tensors, coded / "model.safetensors")
    rewrite(coded, **config)
    return coded, twin


def assert_near(coded, twin):
    logits, expected = native_logits(coded, TOKENS), twins.reference_logits(twin, TOKENS)
    assert low_bit.relative_error(logits, expected) < gguf_files.ROUNDED_ACTIVATIONS


def test_gpt_oss_in_mxfp4(tmp_path):
    def store(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, columns, rows = weight.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    method = {"quant_method": "mxfp4"}
    assert_near(*save_low_bit(tmp_path, "gpt_oss", store, quantization_config=method))


MLX_EXPERTS = {
    "gemma4_moe": ".experts.switch_glu",
    "gpt_oss": ".experts",
    "lfm2_moe": ".switch_mlp",
}


def mlx_views(family, name, weight):
    """mlx-lm's names for a tensor, each with a view of it."""
    if name.endswith("conv.conv.weight"):
        return {name: weight.transpose(1, 2)}
    if family == "lfm2_moe":
        for usual, own in {
            ".w1.": ".gate_proj.",
            ".w3.": ".up_proj.",
            ".w2.": ".down_proj.",
        }.items():
            name = name.replace(usual, own)
    block, _, last = name.rpartition(".experts.")
    if not block:
        return {name: weight}
    parameter = "bias" if last.endswith("_bias") else "weight"
    block += MLX_EXPERTS[family]
    if family == "gpt_oss" and parameter == "weight":
        weight = weight.transpose(1, 2)
    if last.startswith("down_proj"):
        return {f"{block}.down_proj.{parameter}": weight}
    gate, up = (weight[:, ::2], weight[:, 1::2]) if family == "gpt_oss" else weight.chunk(2, 1)
    return {f"{block}.gate_proj.{parameter}": gate, f"{block}.up_proj.{parameter}": up}


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", "gpt_oss", "lfm2_moe", "phi3"])
def test_mlx(tmp_path, family):
    def store(name, weight):
        tensors = {}
        for own_name, view in mlx_views(family, name, weight).items():
            if view.dim() == 1 or own_name.endswith((".bias", "conv.conv.weight")):
                tensors[own_name] = view.clone(memory_format=torch.contiguous_format)
                continue
            module = own_name.removesuffix(".weight")
            coded, values = low_bit.mlx_layer(module, view.contiguous(), 4, 64, torch.bfloat16)
            view.copy_(values)
            tensors |= coded
        return tensors

    assert_near(*save_low_bit(tmp_path, family, store, quantization={"bits": 4, "group_size": 64}))
