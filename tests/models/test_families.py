"""Each family's logits, files and cache."""

import random

import numpy as np
import pytest

from tests.support import HELLO, gguf_files, low_bit, twins
from tests.support.families import FAMILIES

TOKENS = random.Random(0).choices(range(600), k=1400)
LONG = {"max_position_embeddings": 4096}
GREEDY = {"temperature": 0, "ignore_eos": True, "loop_guard": False}


@pytest.fixture(scope="module", params=FAMILIES)
def twin(request, tmp_path_factory):
    return FAMILIES[request.param].save(tmp_path_factory.mktemp("twin"), **LONG)


def test_logits_and_greedy_tokens_are_transformers(shared_session, twin):
    model = shared_session.text(twin, quant="f32")
    assert model.load().backend == "native"
    assert np.abs(model.logits(TOKENS) - twins.reference_logits(twin, TOKENS)).max() < 1e-3
    reply = model.generate(TOKENS[:30], max_tokens=150, **GREEDY).tokens
    expected = twins.reference_logits(twin, TOKENS[:30] + reply)[29:-1].argmax(1)
    assert reply == expected.tolist()


def test_turns_and_edits_reuse_the_cache_and_change_no_token(session, twin):
    model = session.text(twin)
    settings = GREEDY | {"max_tokens": 90, "logprobs": 0}

    def ask(prompt):
        before = model.statistics().prefill_tokens
        reply = model.generate(prompt, **settings)
        computed = model.statistics().prefill_tokens - before
        assert computed == len(prompt) - reply.usage.cached_tokens
        return reply

    first = ask(TOKENS)
    history = TOKENS + first.tokens
    next_turn = history + TOKENS[:40]
    edited = [*TOKENS[:1020], *TOKENS[:40]]
    replies = [ask(next_turn), ask(edited)]
    assert len(history) - replies[0].usage.cached_tokens <= 64
    assert 1020 - replies[1].usage.cached_tokens <= 512

    cold = session.text(twin, threads=1, cache_tokens=2048)
    for prompt, reply in zip([next_turn, edited], replies, strict=True):
        again = cold.generate(prompt, cache_prompt=False, drafts=False, **settings)
        assert (again.usage.cached_tokens, again.choices) == (0, reply.choices)


def test_drafts_and_a_crowded_cache_change_no_sample(session, twin):
    few_tokens = dict.fromkeys([50, 60, 70], 30)  # So that some drafts are right, and some wrong.
    options = GREEDY | {"temperature": 0.7, "seed": 7, "logit_bias": few_tokens, "logprobs": 0}
    prompts = [[*TOKENS[:70], *[50, 60, 70] * count] for count in range(1, 9)]
    roomy, crowded = session.text(twin), session.text(twin, cache_tokens=320)
    plain = [roomy.generate(each, max_tokens=150, drafts=False, **options) for each in prompts]
    steps = roomy.statistics().steps
    drafted = [roomy.generate(each, max_tokens=150, **options) for each in prompts]
    together = crowded.generate(prompts, max_tokens=150, **options)
    for replies in (drafted, together):
        assert [each.choices for each in replies] == [each.choices for each in plain]
    assert roomy.statistics().steps < 2 * steps
    assert crowded.statistics().preemptions > 0


def test_a_window_needs_no_more_memory_for_a_longer_context(session, tmp_path):
    windows = ["sliding_attention"] * 3
    folder = FAMILIES["gemma3"].save(tmp_path, layer_types=windows, max_position_embeddings=10**6)
    models = [
        session.text(folder, quant="f32", context=context, cache_tokens=64)
        for context in (1400, 10**6)
    ]
    assert models[0].load().cache_bytes == models[1].load().cache_bytes
    every_token = 3 * 2 * 2 * 64 * 4 * len(TOKENS)  # Layers, keys and values, heads, floats.
    assert models[1].load().cache_bytes < 0.6 * every_token
    assert np.abs(models[1].logits(TOKENS) - twins.reference_logits(folder, TOKENS)).max() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["F32", "Q4_K"])
def test_gguf(shared_session, tmp_path, family, kind):
    path, twin = gguf_files.save(tmp_path, family, kind)
    model = shared_session.text(path, quant="f32")
    logits, expected = model.logits(TOKENS[:300]), twins.reference_logits(twin, TOKENS[:300])
    if kind == "F32":
        assert np.abs(logits - expected).max() < 1e-3
        replies = [
            each.generate(HELLO, max_tokens=12)
            for each in (model, shared_session.text(twin, quant="f32"))
        ]
        assert replies[0].tokens == replies[1].tokens
    else:
        assert low_bit.relative_error(logits, expected) < gguf_files.ROUNDED_ACTIVATIONS
