"""Rotary embeddings: LongRoPE's choice of factors, and what a GGUF file's keys mean."""

import math
import random

import gguf
import numpy as np
import pytest

import inferry
from inferry.backends.choice import open_model
from inferry.core.options import ModelOptions
from tests.support import gguf_files, low_bit, twins
from tests.support.families import FAMILIES
from tests.support.in_process import native_logits, open_backend

TOKENS = random.Random(0).choices(range(600), k=200)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_GAIN = 1 + 0.1 * math.log(4)
# What is added to the file of a model with YARN, and the parameters that mean the same.
YARN_KEYS = {
    "yarn_attn_factor": (lambda writer: writer.add_rope_scaling_yarn_attn_factor(0.88), {}),
    "yarn_ext_factor": (lambda writer: writer.add_rope_scaling_yarn_ext_factor(0.5), {}),
    "yarn_log_multiplier": (lambda writer: writer.add_rope_scaling_yarn_log_mul(0.7), {}),
    "attn_factor": (
        lambda writer: writer.add_rope_scaling_attn_factors(0.8),
        {"attention_factor": 0.8 * YARN_GAIN},
    ),
}


def error_of(path, twin, tokens=TOKENS, **options):
    logits = native_logits(path, tokens, **options)
    return np.abs(logits - twins.reference_logits(twin, tokens)).max()


@pytest.mark.parametrize(("change", "parameters"), YARN_KEYS.values(), ids=YARN_KEYS)
def test_yarns_keys_in_gguf(tmp_path, change, parameters):
    rope = YARN | parameters
    path, twin = gguf_files.save(tmp_path, "qwen3", "F32", change=change, rope_parameters=rope)
    assert error_of(path, twin) < 1e-3


def halve_twice(writer):
    writer.add_tensor("rope_freqs.weight", np.full(32, 2, np.float32))
    writer.add_rope_scaling_factor(2)


def switch_off(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.NONE)
    writer.add_rope_scaling_orig_ctx_len(0)
    writer.add_rope_scaling_factor(2)


@pytest.mark.parametrize(("change", "factor"), [(halve_twice, 4.0), (switch_off, 1.0)])
def test_divisors_and_linear_scaling_in_gguf(tmp_path, change, factor):
    path, twin = gguf_files.save(tmp_path, "qwen3", "F32", change=change)
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": factor}
    low_bit.configure(twin, rope_parameters=rope)
    assert error_of(path, twin) < 1e-3


@pytest.mark.parametrize("form", ["gguf", "safetensors", "su"])
def test_longrope_takes_its_factors_from_the_context(tmp_path, caplog, form):
    """transformers takes the long ones for a text that is longer than the trained length."""
    path, twin = gguf_files.save(tmp_path, "phi3", "F32", original_max_position_embeddings=100)
    if form == "su":  # As Phi-3 was first published.
        rope = twins.reference(twin).config.rope_parameters
        factors = {key: rope[key] for key in ("short_factor", "long_factor")}
        older = {"rope_scaling": factors | {"type": "su"}, "partial_rotary_factor": 0.5}
        low_bit.configure(twin, rope_parameters=None, **older)
    source = path if form == "gguf" else twin
    assert open_backend(source).max_context == 100
    assert "--context raises it to as many as 4096" in caplog.text
    assert error_of(source, twin, TOKENS[:100]) < 1e-3
    assert error_of(source, twin, TOKENS[:100], context=100) < 1e-3
    assert open_backend(source, context=101).max_context == 4096
    assert error_of(source, twin, TOKENS, context=200) < 1e-3


def test_with_longrope_a_sequences_length_changes_no_earlier_logit(session, tmp_path):
    folder = FAMILIES["phi3"].save(tmp_path, original_max_position_embeddings=100)
    model = session.text(folder, context=300)
    assert np.array_equal(model.logits(TOKENS[:50]), model.logits(TOKENS)[:50])
    with pytest.raises(inferry.ContextLengthError, match="100 tokens"):
        session.text(folder, quant="q8").generate(TOKENS)


def test_with_torch_a_long_prompt_needs_no_option(tmp_path):
    folder = FAMILIES["phi3"].save(tmp_path, original_max_position_embeddings=100)

    def backend_for(**options):
        return open_model(ModelOptions.of(str(folder), options), id)[1].backend

    assert backend_for() == backend_for(quant="f32") == "torch"
    assert backend_for(context=100) == backend_for(context=300) == "native"
