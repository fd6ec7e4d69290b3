"""Each family's logits, files and cache."""

import random

import numpy as np
import pytest

import inferry
from tests.support import HELLO, gguf_files, low_bit, twins
from tests.support.families import FAMILIES
from tests.support.in_process import native_logits

TOKENS = random.Random(0).choices(range(600), k=1400)
LONG = {"max_position_embeddings": 4096}
GREEDY = {"temperature": 0, "ignore_eos": True, "loop_guard": False}
# A family for each way of keeping a cache. test_same_answer.py has all the others' drafts.
CACHE_KINDS = ["granitemoe", "gemma4", "lfm2", "qwen3_5"]


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    """A twin's folder, and its model in a worker that the family's tests share."""
    folder = FAMILIES[request.param].save(tmp_path_factory.mktemp("twin"), **LONG)
    with inferry.Session() as session:
        yield folder, session.text(folder, quant="f32", context=2048)


def test_logits_and_greedy_tokens_are_transformers(served):
    twin, model = served
    assert model.load().backend == "native"
    assert np.abs(model.logits(TOKENS) - twins.reference_logits(twin, TOKENS)).max() < 1e-3
    reply = model.generate(TOKENS[:30], max_tokens=150, **GREEDY).tokens
    expected = twins.reference_logits(twin, TOKENS[:30] + reply)[29:-1].argmax(1)
    assert reply == expected.tolist()


def test_turns_and_edits_reuse_the_cache_and_change_no_token(served):
    _, model = served
    settings = GREEDY | {"max_tokens": 90, "logprobs": 0}
    tokens = TOKENS[::-1]  # The cache has nothing of these yet.

    def ask(prompt, **options):
        before = model.statistics().prefill_tokens
        reply = model.generate(prompt, **settings, **options)
        computed = model.statistics().prefill_tokens - before
        assert computed == len(prompt) - reply.usage.cached_tokens
        return reply

    def ask_cold(prompt):
        reply = ask(prompt, cache_prompt=False, drafts=False)
        assert reply.usage.cached_tokens == 0
        return reply

    history = tokens + ask_cold(tokens).tokens
    next_turn = history + tokens[:40]
    edited = [*tokens[:1020], *tokens[:40]]
    cold = [ask_cold(next_turn), ask_cold(edited)]

    assert tokens + ask(tokens).tokens == history
    warm = [ask(next_turn), ask(edited)]
    assert len(history) - warm[0].usage.cached_tokens <= 64
    assert 1020 - warm[1].usage.cached_tokens <= 512
    assert [each.choices for each in warm] == [each.choices for each in cold]


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_drafts_and_a_crowded_cache_change_no_sample(session, tmp_path, family):
    twin = FAMILIES[family].save(tmp_path, **LONG)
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
def test_gguf(tmp_path, family, kind):
    path, twin = gguf_files.save(tmp_path, family, kind)
    logits, expected = native_logits(path, TOKENS[:300]), twins.reference_logits(twin, TOKENS[:300])
    if kind == "F32":
        assert np.abs(logits - expected).max() < 1e-3
    else:
        assert low_bit.relative_error(logits, expected) < gguf_files.ROUNDED_ACTIVATIONS


def test_a_gguf_file_chats_as_its_twin_does(session, tmp_path):
    models = [
        session.text(each, quant="f32") for each in gguf_files.save(tmp_path, "gemma4", "F32")
    ]
    from_file, from_twin = (model.generate(HELLO, max_tokens=12) for model in models)
    assert from_file.tokens == from_twin.tokens
