"""Logits against transformers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import inferry
from inferry import _native
from inferry.backends.native import architectures
from inferry.checkpoints.folder import Checkpoint
from tests.support import PROSE, SMOL, twins
from tests.support.families import FAMILIES
from tests.support.in_process import native_logits

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
TWINS = {
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, biases, bf16": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "dtype": torch.bfloat16},
    ),
    "llama3 rope, sharded": ("llama", {"rope_parameters": LLAMA3, "shard": "100KB"}),
    "yarn, f16": ("llama", {"rope_parameters": YARN, "dtype": torch.float16}),
    "mistral, past its window": ("mistral", {"sliding_window": 50, "head_dim": 24}),
    "mistral, with a window in one layer": (
        "ministral",
        {
            "sliding_window": 50,
            "head_dim": 24,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "llama, gelu": ("llama", {"hidden_act": "gelu"}),
    "lfm2, biases, four taps, untied, convolutions only": (
        "lfm2",
        {
            "hidden_size": 96,
            "layer_types": ["conv", "conv"],
            "conv_bias": True,
            "use_cache": False,
            "conv_L_cache": 4,
            "block_auto_adjust_ff_dim": False,
            "tie_word_embeddings": False,
        },
    ),
    "gemma3, biases, a soft cap, its own scale": (
        "gemma3_text",
        {
            "num_hidden_layers": 7,
            "sliding_window": 33,
            "head_dim": 24,
            "query_pre_attn_scalar": 50,
            "attention_bias": True,
            "final_logit_softcapping": 2.0,
        },
    ),
    "gpt-oss and its default YaRN": ("gpt_oss", {"num_local_experts": 4, "attention_bias": False}),
    "phi3, plain": ("phi3", {"pad_token_id": None}),
    "qwen2": ("qwen2", {"vocab_size": 700}),
    "qwen2, windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    ),
    "qwen3, yarn": ("qwen3", {"head_dim": 48, "rope_parameters": YARN}),
}
TOKENS = random.Random(0).choices(range(600), k=300)


@pytest.mark.parametrize(("model_type", "fields"), TWINS.values(), ids=TWINS)
def test_twin(tmp_path, model_type, fields):
    folder = twins.save(tmp_path, model_type, **fields)
    expected = twins.reference_logits(folder, TOKENS)
    assert np.abs(native_logits(folder, TOKENS) - expected).max() < 1e-3


def test_the_older_spelling_of_rope_scaling(session, tmp_path):
    folder = twins.save(tmp_path, "llama", rope_parameters=LLAMA3)
    expected = twins.reference_logits(folder, TOKENS)
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config))
    assert np.abs(session.text(folder, quant="f32").logits(TOKENS) - expected).max() < 1e-3


OLDER_SPELLINGS = {
    "mistral with layer_types": (
        "ministral",
        TWINS["mistral, with a window in one layer"][1],
        {"model_type": "mistral"},
    ),
    "the trained length beside the rope's parameters": (
        "llama",
        {"rope_parameters": YARN},
        {"original_max_position_embeddings": 40},
    ),
    "gemma3 as it was first published": (
        "gemma3_text",
        FAMILIES["gemma3"].fields,
        {
            "layer_types": None,
            "sliding_window_pattern": 2,
            "rope_parameters": None,
            "rope_theta": 2e5,
            "rope_local_base_freq": 3e3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "lfm2 as it was first published": (
        "lfm2",
        FAMILIES["lfm2"].fields | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
        {
            "layer_types": None,
            "full_attn_idxs": [2],
            "intermediate_size": None,
            "block_ff_dim": 136,
            "rope_parameters": None,
            "rope_theta": 5e4,
            "tie_word_embeddings": None,
            "tie_embedding": True,
        },
    ),
}


@pytest.mark.parametrize(
    ("model_type", "fields", "changes"), OLDER_SPELLINGS.values(), ids=OLDER_SPELLINGS
)
def test_other_spellings_of_a_configuration(tmp_path, model_type, fields, changes):
    path = twins.save(tmp_path, model_type, **fields) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    expected = twins.reference_logits(tmp_path, TOKENS)
    assert np.abs(native_logits(tmp_path, TOKENS) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"per_layer_config": {"1": {"num_key_value_heads": 1}}}, "per_layer_config"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "each type of layer"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial rotary"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("phi3", {"partial_rotary_factor": 0.25}, "5 of a head's 20"),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "rope factors"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("lfm2", {"hidden_size": 96, "layer_types": ["conv", "sliding_attention"]}, "sliding_att"),
    ],
)
def test_a_key_that_would_not_be_followed_is_refused(tmp_path, model_type, changes, words):
    config = twins.SHAPE | {"model_type": model_type, "vocab_size": 600} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(inferry.UnsupportedModelError, match=words):
        architectures.read_decoder(Checkpoint(str(tmp_path), tmp_path))


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_each_instruction_set_can_be_forced(session, tiny, monkeypatch, isa):
    monkeypatch.setenv("INFERRY_ISA", isa)
    model = session.text(tiny, quant="f32")
    assert model.load().instruction_set == isa
    assert np.abs(model.logits(TOKENS) - twins.reference_logits(tiny, TOKENS)).max() < 1e-3


@pytest.mark.slow
def test_smollm2_logits_and_greedy_text(session, smol):
    model, tokenizer = session.text(SMOL, quant="f32"), twins.reference_tokenizer(smol)
    tokens = tokenizer.encode(PROSE[:1500])
    assert np.abs(model.logits(PROSE[:1500]) - twins.reference_logits(smol, tokens)).max() < 1e-3

    messages = [{"role": "user", "content": "Name three rivers."}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = twins.reference(smol).generate(**prompt, max_new_tokens=24, do_sample=False)
    expected = output[0, prompt["input_ids"].shape[1] :].tolist()
    reply = model.generate("Name three rivers.", max_tokens=24)
    assert reply.tokens == expected
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_perplexity_scores_the_second_half_of_each_window(session, tmp_path):
    folder, text = twins.save(tmp_path, "llama"), PROSE[:2000]
    tokens = twins.reference_tokenizer(folder).encode(text)
    scores = []
    for start in range(0, len(tokens) - 63, 64):
        window = [tokens[0], *tokens[start + 1 : start + 64]]  # Each opens with the start token.
        logprobs = twins.reference_logprobs(folder, window)
        scores += [logprobs[position, window[position + 1]] for position in range(32, 63)]
    found = session.text(folder, quant="f32").perplexity(text, window=64)
    assert found.scored_tokens == len(scores)
    assert found.perplexity == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)


@pytest.mark.parametrize("stored", ["both, and they differ", "only the head", "with no prefix"])
def test_the_ways_in_which_tied_weights_are_stored(session, tmp_path, stored):
    folder = twins.save(tmp_path, "llama", tie_word_embeddings=True)
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if stored == "with no prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    elif stored == "only the head":
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    else:
        tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    expected = twins.reference_logits(folder, TOKENS)
    assert np.abs(session.text(folder, quant="f32").logits(TOKENS) - expected).max() < 1e-3


def test_the_manuals_example_is_the_real_file():
    page = Path(__file__).parents[2] / "docs" / "adding-an-architecture.md"
    source = Path(architectures.__file__).with_name("granite.py")
    assert source.read_text("utf-8") in page.read_text("utf-8")
