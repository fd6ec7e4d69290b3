"""Whole models from GGUF, MLX, BitNet, MXFP4 and FP8 files, against transformers."""

import random

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import inferry
from tests.models.test_architectures import LLAMA3, YARN
from tests.support import HELLO, PROSE, gguf_files, low_bit, twins
from tests.support.gguf_files import ROUNDED_ACTIVATIONS

ONES = np.ones(256, np.float32)
TOKENS = random.Random(0).choices(range(600), k=150)


def mixture(name):
    """As in Q4_K_M and its relatives, the tensors of one fused product differ in type."""
    kinds = {"attn_v": "Q6_K", "ffn_down": "Q5_K", "ffn_up": "Q3_K", "token_embd": "Q2_K"}
    return kinds.get(name.split(".")[-2], "Q4_K")


def dynamic_mixture(name):
    """As in "UD" files, each layer has types of its own."""
    kinds = {
        "blk.0": ["IQ1_S", "IQ1_M", "IQ2_S", "IQ4_NL", "IQ2_XXS", "IQ2_XS", "IQ3_XXS"],
        "blk.1": ["IQ3_S", "MXFP4", "IQ4_XS", "PTQ1_0", "IQ3_XXS", "IQ4_XS", "MXFP4"],
    }
    modules = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    layer, _, module = name.removesuffix(".weight").removesuffix("_exps").rpartition(".")
    return kinds[layer][modules.index(module)] if layer in kinds else "IQ4_XS"


def save_mixed_mlx(folder):
    """MXFP4 experts among affine layers of odd widths, whose own tables name no mode."""
    widths = {
        "model.layers.0.mlp.switch_mlp.gate_proj": 3,
        "model.layers.0.mlp.switch_mlp.up_proj": 3,
        "model.layers.0.mlp.switch_mlp.down_proj": 6,
        "model.layers.0.mlp.gate": 8,
        "model.layers.1.self_attn.q_proj": 5,
        "model.layers.1.self_attn.o_proj": 6,
        "lm_head": 3,
    }
    overrides = {module: {"bits": bits, "group_size": 64} for module, bits in widths.items()}
    return low_bit.save_mlx(
        folder, 4, 32, overrides=overrides, mode="mxfp4", model_type="qwen3_moe"
    )


# A token takes every expert, so that no rounding changes a choice.
FEW_EXPERTS = {"num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 3}
GGUF_TWINS = {
    "ternary": ("qwen3", "Q2_0", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "ternary, as Prism ML wrote it": ("qwen3", "old Q2_0", {}),
    "1-bit": ("qwen3", "Q1_0", {}),
    "mixed, split": ("llama", mixture, {"split": 8}),
    "IQ types": ("llama", dynamic_mixture, {}),
    "IQ experts": ("qwen3_moe", dynamic_mixture, FEW_EXPERTS),
    "biases": ("qwen2", "Q5_1", {}),
}


@pytest.mark.parametrize(("model_type", "kinds", "fields"), GGUF_TWINS.values(), ids=GGUF_TWINS)
def test_quantized_gguf(shared_session, tmp_path, model_type, kinds, fields):
    path, twin = gguf_files.save(tmp_path, model_type, kinds, **fields)
    logits = shared_session.text(path).logits(TOKENS)
    assert (
        low_bit.relative_error(logits, twins.reference_logits(twin, TOKENS)) < ROUNDED_ACTIVATIONS
    )


def test_a_lone_file_is_the_whole_model(shared_session, tmp_path):
    path, twin = gguf_files.save(tmp_path, "llama", "BF16", rope_parameters=LLAMA3)
    lone, original = (shared_session.text(each, quant="f32") for each in (path, twin))
    assert np.abs(lone.logits(TOKENS) - twins.reference_logits(twin, TOKENS)).max() < 1e-3
    text = PROSE[:900] + " 東京 <think>  x<|end|>\n\n"
    assert lone.tokenize(text).tokens == twins.reference_tokenizer(twin).encode(text)
    replies = [each.generate(HELLO, max_tokens=12) for each in (lone, original)]
    assert replies[0].tokens == replies[1].tokens
    assert lone.load().defaults.end_token_ids == [twins.END]


@pytest.mark.parametrize(
    ("bits", "group", "dtype", "overrides"),
    [
        (1, 128, torch.float16, {}),
        (2, 128, torch.bfloat16, {}),
        (
            4,
            64,
            torch.float32,
            {"lm_head": False, "model.layers.0.self_attn.v_proj": {"bits": 8, "group_size": 32}},
        ),
    ],
)
def test_mlx(shared_session, tmp_path, bits, group, dtype, overrides):
    packed, twin = low_bit.save_mlx(tmp_path, bits, group, dtype, overrides)
    logits = shared_session.text(packed).logits(TOKENS)
    assert (
        low_bit.relative_error(logits, twins.reference_logits(twin, TOKENS)) < ROUNDED_ACTIVATIONS
    )


def test_mlxs_experts_in_mxfp4_and_odd_widths(shared_session, tmp_path):
    packed, twin = save_mixed_mlx(tmp_path)
    logits = shared_session.text(packed).logits(TOKENS)
    assert (
        low_bit.relative_error(logits, twins.reference_logits(twin, TOKENS)) < ROUNDED_ACTIVATIONS
    )


@pytest.mark.parametrize(("model_type", "block"), [("qwen3", None), ("qwen3_moe", [64, 128])])
def test_fp8(shared_session, tmp_path, model_type, block):
    """It runs just as a copy does that has transformers' floats for it."""
    folder = low_bit.save_fp8(tmp_path / "fp8", block, model_type)
    floats = low_bit.save_twin(tmp_path / "floats", model_type)
    safetensors.torch.save_file(twins.reference(folder).state_dict(), floats / "model.safetensors")
    expected = twins.reference_logits(folder, TOKENS)
    exact, packed = (shared_session.text(folder, quant=quant) for quant in ("f32", None))
    assert np.abs(exact.logits(TOKENS) - expected).max() < 1e-3
    assert np.array_equal(packed.logits(TOKENS), shared_session.text(floats).logits(TOKENS))
    assert (packed.load().backend, packed.load().quantization) == ("native", "q8")


def test_gpt_oss_in_mxfp4(shared_session, tmp_path):
    folder = low_bit.save_mxfp4(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    with torch.no_grad():
        expected = reference.float()(torch.tensor([TOKENS])).logits[0].numpy()
    model = shared_session.text(folder)
    assert low_bit.relative_error(model.logits(TOKENS), expected) < ROUNDED_ACTIVATIONS
    assert (model.load().backend, model.load().quantization) == ("native", "MXFP4")


def test_another_method_of_quantization_is_named(session, tmp_path):
    folder = low_bit.save_fp8(tmp_path, None)
    low_bit.configure(folder, quantization_config={"quant_method": "modelopt"})
    with pytest.raises(inferry.UnsupportedModelError, match="modelopt"):
        session.text(folder, backend="native").load()


@pytest.mark.parametrize("linear_class", ["bitlinear", "autobitlinear"])
def test_bitnet(shared_session, tmp_path, linear_class):
    folder = low_bit.save_bitnet(tmp_path, linear_class)
    with torch.compiler.set_stance("force_eager"):
        expected = twins.reference_logits(folder, TOKENS)
    logits = shared_session.text(folder, quant="f32").logits(TOKENS)
    # Both round activations alike, until one falls on the other side of a half.
    assert np.abs(logits[:2] - expected[:2]).max() < 1e-3
    assert low_bit.relative_error(logits, expected) < ROUNDED_ACTIVATIONS


@pytest.mark.parametrize("setting", [{"use_rms_norm": True}, {"quantization_mode": "online"}])
def test_bitnet_settings_that_native_lacks_are_named(session, tmp_path, setting):
    folder = low_bit.save_bitnet(tmp_path, "autobitlinear")
    low_bit.configure(folder, quantization_config={"quant_method": "bitnet"} | setting)
    with pytest.raises(inferry.UnsupportedModelError, match=next(iter(setting))):
        session.text(folder, backend="native").load()


def test_bonsai_has_its_makers_defaults(shared_session, tmp_path):
    path, _ = gguf_files.save(tmp_path, "qwen3", "Q1_0", name="Bonsai-1.7B-Q1_0.gguf")
    model = shared_session.text(path)
    defaults = model.load().defaults
    assert (defaults.temperature, defaults.top_p, defaults.top_k) == (0.5, 0.85, 20)

    def tokens(**sampling):
        return model.generate(HELLO, max_tokens=20, seed=1, **sampling).tokens

    assert tokens() == tokens(temperature=0.5, top_p=0.85, top_k=20) != tokens(temperature=0)
    assert model.detokenize(model.tokenize(HELLO).tokens).endswith("<think></think>")


def test_yarn_without_truncation_and_declared_defaults(shared_session, tmp_path):
    def declare(writer):
        writer.add_bool("qwen3.rope.scaling.yarn_truncate", False)
        writer.add_int32("general.sampling.penalty_last_n", 8)

    rope = YARN | {"truncate": False}
    path, twin = gguf_files.save(tmp_path, "qwen3", "F32", change=declare, rope_parameters=rope)
    model = shared_session.text(path, quant="f32")
    assert np.abs(model.logits(TOKENS) - twins.reference_logits(twin, TOKENS)).max() < 1e-3
    assert model.load().defaults.repetition_context_size == 8


def test_a_llama_file_with_a_window_is_a_mistral(shared_session, tmp_path):
    path, twin = gguf_files.save(
        tmp_path, "llama", "F32", change=lambda w: w.add_sliding_window(40)
    )
    low_bit.configure(twin, model_type="mistral", sliding_window=40)
    logits = shared_session.text(path, quant="f32").logits(TOKENS)
    assert np.abs(logits - twins.reference_logits(twin, TOKENS)).max() < 1e-3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda writer: writer.add_rope_dimension_count(32), "rope.dimension_count = 32"),
        (lambda writer: writer.add_causal_attention(False), "attention.causal = False"),
        (lambda writer: writer.add_tensor("blk.1.attn_q_norm.weight", ONES), "attn_q_norm"),
        (lambda writer: writer.add_tensor("blk.1.attn_output.bias", ONES), "o_proj.bias"),
    ],
)
def test_what_a_gguf_file_asks_for_is_followed_or_named(session, tmp_path, change, words):
    path, _ = gguf_files.save(tmp_path, "llama", "Q4_0", change=change)
    with pytest.raises(inferry.UnsupportedModelError, match=words):
        session.text(path).load()
