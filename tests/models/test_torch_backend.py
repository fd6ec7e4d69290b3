"""Decoders on the torch backend, against transformers' own generation."""

import numpy as np
import pytest
import torch

from inferry.backends.base import BackendState, Chunk
from tests.support import PROSE, twins
from tests.support.bench import Bench

PROMPTS = ["The capital of France is", "Hi", PROSE[:400], "One, two, three,"]
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 10,
    "long_factor": [4.0] * 10,
}
TWINS = {
    "recurrent layers": ("qwen3_5_text", HYBRID),
    "a sliding window": (
        "gemma3_text",
        {
            "head_dim": 16,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "no attention": ("mamba", {}),
    "frequencies that switch": (
        "phi3",
        {"pad_token_id": 0, "original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE},
    ),
    "chunked attention": (
        "llama4_text",
        {
            "head_dim": 16,
            "attention_chunk_size": 16,
            "intermediate_size_mlp": 64,
            "num_local_experts": 2,
        },
    ),
}


def greedy(folder, prompt, count):
    tokens = torch.tensor([twins.reference_tokenizer(folder).encode(prompt)])
    output = twins.reference(folder).generate(
        tokens,
        use_cache=False,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return output[0, tokens.shape[1] :].tolist()


@pytest.mark.parametrize(("model_type", "fields"), TWINS.values(), ids=TWINS)
def test_sequences_join_leave_and_are_preempted(tmp_path, model_type, fields):
    bench = Bench(folder := twins.save(tmp_path, model_type, **fields), blocks=10)
    counts = [40, 9, 30, 36]
    for key, (prompt, count) in enumerate(zip(PROMPTS, counts, strict=True)):
        bench.add(key, prompt, count)
    bench.finish()
    assert bench.tokens == {
        key: greedy(folder, PROMPTS[key], count) for key, count in enumerate(counts)
    }
    assert sum(step.preemptions for step in bench.steps)


def test_decodes_share_a_call_and_running_out_of_memory_fails_one_job(tmp_path):
    bench, sizes = Bench(folder := twins.save(tmp_path, "qwen3_5_text", **HYBRID)), []

    def small_device(module, inputs):
        sizes.append(inputs[0].shape[:2])
        if sizes[-1][1] > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")

    bench.backend._decoder.model.model.layers[1].mlp.register_forward_pre_hook(small_device)
    for key, prompt in enumerate(PROMPTS):
        bench.add(key, prompt, 12)
    bench.finish()
    assert "ran out of memory" in bench.failures.pop(2).message
    assert bench.failures == dict.fromkeys([0, 1, 3])
    assert all(bench.tokens[key] == greedy(folder, PROMPTS[key], 12) for key in bench.failures)
    assert (3, 1) in sizes


def test_a_prompt_in_chunks_gives_every_position_its_logits(tmp_path):
    backend = Bench(folder := twins.save(tmp_path, "qwen3_5_text", **HYBRID)).backend
    tokens, state = list(range(20, 120)), BackendState()
    rows = [
        backend.forward([Chunk(tokens[a:b], a, range(a, b), state=state)])
        for a, b in [(0, 70), (70, 71), (71, 100)]
    ]
    assert np.abs(np.concatenate(rows) - twins.reference_logits(folder, tokens)).max() < 1e-3
