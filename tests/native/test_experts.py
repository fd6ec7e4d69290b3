"""Routing and the experts' products against NumPy, on every instruction set that is here."""

import numpy as np
import pytest

from inferry import _native
from inferry._native import Activation
from inferry.backends.native import panels
from tests.native.matrices import FORMATS, float_matrix, multiply, random_matrix

pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())
EXPERTS, CHOSEN = 7, 3
MIXTURE = _native.Mixture(2, EXPERTS, CHOSEN)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def route(isa, logits, scales, **options):
    plan, out = _native.Plan(isa, 2), np.empty((len(logits), 32), np.float32)
    plan.route("", 0, 1, CHOSEN, scales, **options)
    plan.run(_native.Pool(2), {0: out, 1: panels.pad(logits, len(logits), 32)})
    return out[:, :CHOSEN].astype(int), out[:, CHOSEN : 2 * CHOSEN]


def random_routing(rng, tokens):
    """The last expert is never chosen."""
    numbers = np.array([rng.permutation(EXPERTS - 1)[:CHOSEN] for _ in range(tokens)])
    weights = rng.uniform(size=numbers.shape).astype(np.float32)
    return (
        numbers,
        weights,
        panels.pad(np.hstack([numbers, weights]).astype(np.float32), tokens, 32),
    )


@pytest.mark.parametrize("is_sigmoid", [False, True])
@pytest.mark.parametrize("normalizes", [False, True])
def test_the_highest_scores_are_chosen_and_weighed(isa, is_sigmoid, normalizes):
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 2, (40, EXPERTS)).astype(
        np.float32
    )  # Mostly below the padding's zeros.
    scales, bias = rng.uniform(0.1, 0.5, (2, EXPERTS)).astype(np.float32)
    options = {"sigmoid": is_sigmoid, "choice_bias": bias if is_sigmoid else None}
    numbers, weights = route(isa, logits, scales, normalizes=normalizes, **options)
    scores = (
        sigmoid(logits) if is_sigmoid else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    )
    assert np.array_equal(numbers, np.argsort(-scores - is_sigmoid * bias)[:, :CHOSEN])
    chosen = np.take_along_axis(scores, numbers, 1)
    if normalizes:
        chosen /= chosen.sum(1, keepdims=True) + is_sigmoid * 1e-6
    np.testing.assert_allclose(weights, chosen * scales[numbers], rtol=1e-5)


def test_ties_go_to_the_earlier_expert_and_bad_logits_still_choose(isa):
    logits = np.array([[0, 1, 1, 0, 1, 1, 0], [np.nan] * EXPERTS], np.float32)
    numbers, weights = route(isa, logits, np.ones(EXPERTS, np.float32))
    assert numbers.tolist() == [[1, 2, 4], [0, 1, 2]]
    assert np.isnan(weights[1]).all()


@pytest.mark.parametrize("name", FORMATS)
def test_each_slot_has_the_bits_of_a_plain_product(isa, name):
    rng, form = np.random.default_rng(1), FORMATS[name]
    columns = max(256, form.block)
    matrix = random_matrix(rng, EXPERTS * 64, columns, form)[0]
    bias = rng.normal(size=EXPERTS * 64).astype(np.float32)
    norm = _native.Norm(rng.normal(size=columns).astype(np.float32), 1e-6)
    for tokens, reads_slots in [(1, False), (1, True), (9, True), (70, False)]:
        numbers, _, routing = random_routing(rng, tokens)
        order = np.argsort(numbers.ravel(), kind="stable")
        x = rng.normal(size=(tokens * CHOSEN if reads_slots else tokens, columns)).astype(
            np.float32
        )
        plan, found = _native.Plan(isa, 3), np.empty((tokens * CHOSEN, 64), np.float32)
        plan.expert_linear("", 0, 1, matrix, MIXTURE, reads_slots, norm=norm, bias=bias)
        plan.run(_native.Pool(1 + tokens % 3), {0: found, 1: x, 2: routing})
        inputs = x if reads_slots else x[order // CHOSEN]
        by_all = multiply(isa, matrix, inputs, EXPERTS * 64, norm=norm, bias=bias)
        expected = by_all.reshape(-1, EXPERTS, 64)[np.arange(len(order)), numbers.ravel()[order]]
        assert np.array_equal(found, expected)


def test_a_whole_mixture_with_gpt_oss_activation(isa):
    rng = np.random.default_rng(2)
    gate, up, down = rng.normal(size=(3, EXPERTS, 32, 32)).astype(np.float32)
    x, residual = rng.normal(size=(2, 20, 32)).astype(np.float32)
    numbers, weights, routing = random_routing(rng, len(x))
    fused = float_matrix(panels.interleave(gate.reshape(-1, 32), up.reshape(-1, 32)))
    unit = {"activation": Activation.CAPPED_SWISH, "up_activation": Activation.CLAMPED_PLUS_ONE}
    plan, found = _native.Plan(isa, 6), np.empty_like(x)
    plan.expert_linear("", 4, 1, fused, MIXTURE, False, gated=True, **unit)
    plan.expert_linear("", 5, 4, float_matrix(down.reshape(-1, 32)), MIXTURE, True)
    plan.mix_experts("", 0, 5, MIXTURE, residual=3)
    plan.run(_native.Pool(2), {0: found, 1: x, 2: routing, 3: residual})

    gates = np.minimum(np.einsum("tcoi,ti->tco", gate[numbers], x, dtype=float), 7)
    ups = np.clip(np.einsum("tcoi,ti->tco", up[numbers], x, dtype=float), -7, 7)
    hidden = gates * sigmoid(1.702 * gates) * (ups + 1)
    expected = residual + np.einsum("tcoi,tci,tc->to", down[numbers], hidden, weights)
    np.testing.assert_allclose(found, expected, atol=5e-4)
    # The profile counts the experts that were read, which leaves out the last.
    assert plan.take_profile()[""][1] == (EXPERTS - 1) * 3 * 32 * 32 * 4


@pytest.mark.parametrize("number", [-1, EXPERTS, np.nan])
def test_an_expert_that_does_not_exist_never_reaches_a_kernel(isa, number):
    routing = random_routing(np.random.default_rng(3), 1)[2]
    routing[0, 1] = number
    plan = _native.Plan(isa, 3)
    plan.expert_linear(
        "", 0, 1, float_matrix(np.ones((EXPERTS * 32, 32), np.float32)), MIXTURE, False
    )
    with pytest.raises(ValueError, match="no such expert"):
        plan.run(_native.Pool(1), {1: np.ones((1, 32), np.float32), 2: routing})
