"""The sampler against transformers' logits processors."""

import math

import numpy as np
import pytest
import torch
import transformers

import inferry
from inferry import _native
from inferry.core.sampling import Sampling
from inferry.engine.sampler import Sampler


def logits(seed, size=2000):
    return (np.random.default_rng(seed).normal(size=size) * 3).astype(np.float32)


@pytest.mark.parametrize("seed", range(20))
def test_the_distribution_is_transformers(seed):
    rng = np.random.default_rng(seed)
    temperature, top_p, min_p = rng.uniform(0.2, 2), rng.uniform(0.1, 1), rng.choice([0, 0.05])
    top_k = int(rng.choice([1, 40, 5000]))
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = warpers(None, torch.tensor(logits(seed)).double()[None]).softmax(-1)[0].numpy()
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    tokens, weights = Sampler(sampling, 0, 0).distribution(logits(seed))
    found = np.zeros(2000)
    found[tokens] = weights / weights.sum()
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_draws_follow_the_distribution():
    shares = np.array([0.5, 0.3, 0.15, 0.05])
    sampler, tokens = Sampler(Sampling(temperature=1), 1, 0), [3, 511, 512, 1999]
    row = np.full(2000, -np.inf, np.float32)
    row[tokens] = np.log(shares)
    counts = np.bincount([sampler.sample(row.copy(), [0] * n) for n in range(4000)])[tokens]
    assert counts.sum() == 4000
    assert (np.square(counts - 4000 * shares) / (4000 * shares)).sum() < 16.3  # χ², p = 0.001


@pytest.mark.parametrize("window", [None, 3])
def test_repetition_penalty(window):
    history, row = [5, 9, 9, 700, 12, 9], logits(0)
    seen = torch.tensor([history[-(window or 99) :]])
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(seen, torch.tensor(row)[None])
    Sampler(Sampling(repetition_penalty=1.3, repetition_context_size=window), 0, 0).sample(
        row, history
    )
    np.testing.assert_allclose(row, expected[0], rtol=1e-6)


def test_presence_frequency_and_bias_count_only_the_reply():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={1: -1})
    sampler = Sampler(sampling, 0, 0)
    for _ in range(3):
        row = np.array([9, 2, 1], np.float32)
        assert sampler.sample(row, [2, 2]) == 0
    assert row.tolist() == [9 - 0.5 - 2 * 0.25, 1, 1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", math.nan),
        ("temperature", -1),
        ("temperature", "1"),
        ("top_p", math.inf),
        ("top_k", 1.5),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("repetition_context_size", -2),
        ("presence_penalty", 10**400),
        ("frequency_penalty", True),
        ("seed", 2**64),
        ("max_tokens", -2),
        ("logit_bias", {3: math.nan}),
        ("logit_bias", {9999: 1}),
        ("end_token_ids", [9999]),
        ("stop", [""]),
        ("n", 0),
    ],
)
def test_a_bad_value_is_refused_by_name(shared_session, tiny, name, value):
    with pytest.raises(inferry.InvalidRequestError, match=name) as caught:
        shared_session.text(tiny).generate("Hi", **{name: value})
    assert caught.value.param == name


@pytest.mark.parametrize("size", [1, 17, 256, 1003])
def test_a_draw_inverts_the_running_sum_and_never_takes_a_weight_of_zero(size):
    rng = np.random.default_rng(size)
    weights = (rng.integers(0, 4, size) * (np.arange(size) // 256 != 1)).astype(np.float32)
    weights[size // 9] = 1
    sums = np.cumsum(weights)
    for share in [0, 1 - 2**-53, *rng.random(200)]:
        assert _native.draw(weights, share) == np.searchsorted(
            sums, share * float(sums[-1]), "right"
        )
