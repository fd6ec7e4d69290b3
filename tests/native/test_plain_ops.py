"""The plain ops and the convolution against NumPy, on every instruction set that is here."""

import numpy as np
import pytest

from inferry import _native
from inferry._native import Activation, Combination
from inferry.backends.native import panels

pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())


def random_rows(count, width, seed=0):
    values = np.random.default_rng(seed).normal(0, 3, (count, width)).astype(np.float32)
    return panels.pad(values, count, panels.padded(width))


def run_op(isa, add_op, inputs, width):
    plan = _native.Plan(isa, 3)
    add_op(plan)
    out = np.full((len(inputs[0]), width), np.nan, np.float32)
    plan.run(_native.Pool(2), dict(enumerate([out, *inputs])))
    return out


def test_add_multiply_and_slice(isa):
    a, b = random_rows(9, 70), random_rows(9, 70, seed=1)
    assert np.array_equal(
        run_op(isa, lambda p: p.combine("", 0, 1, 2, Combination.ADD), [a, b], 96), a + b
    )
    assert np.array_equal(
        run_op(isa, lambda p: p.combine("", 0, 1, 2, Combination.MULTIPLY), [a, b], 96), a * b
    )
    sliced = run_op(isa, lambda plan: plan.slice("", 0, 1, 21, 40), [a], 64)
    assert np.array_equal(sliced, panels.pad(a[:, 21:61], 9, 64))
    with pytest.raises(ValueError, match="outside its input"):
        run_op(isa, lambda plan: plan.slice("", 0, 1, 90, 7), [a], 32)
    with pytest.raises(ValueError, match="different shapes"):
        run_op(isa, lambda plan: plan.combine("", 0, 1, 2, Combination.ADD), [a, b[:3]], 96)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (Activation.NONE, lambda x: x),
        (Activation.TANH, np.tanh),
        (Activation.SILU, lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_activations_with_scales(isa, activation, function):
    x = random_rows(9, 70)
    found = run_op(isa, lambda plan: plan.activate("", 0, 1, activation, 0.25, 3.0), [x], 96)
    np.testing.assert_allclose(found, 3 * function(x.astype(float) / 4), atol=2e-6)
    assert not found[:, 70:].any()


def test_rows_are_scaled_by_their_first_factor(isa):
    x, factors = random_rows(9, 70), random_rows(9, 1, seed=1)
    found = run_op(isa, lambda p: p.combine("", 0, 1, 2, Combination.SCALE_ROWS), [x, factors], 96)
    assert np.array_equal(found, x * factors[:, :1])


@pytest.mark.parametrize("block", [16, 128])
def test_the_hadamard_rotation_and_its_inverse(isa, block):
    rng, x = np.random.default_rng(block), random_rows(5, 256)
    signs, order = rng.choice([-1, 1], 256).astype(np.float32), rng.permutation(256)
    places = np.arange(block)
    hadamard = (-1.0) ** np.bitwise_count(places[:, None] & places) / np.sqrt(block)
    rotated = run_op(isa, lambda plan: plan.hadamard("", 0, 1, block, signs, order), [x], 256)
    expected = (x[:, order] * signs).reshape(-1, block) @ hadamard
    np.testing.assert_allclose(rotated, expected.reshape(x.shape), atol=1e-5)
    back = run_op(isa, lambda p: p.hadamard("", 0, 1, block, signs, inverse=True), [rotated], 256)
    np.testing.assert_allclose(back, x[:, order], atol=1e-5)


class Convolver:
    """A convolution of 160 channels, whose states take one page each."""

    def __init__(self, isa, taps, **options):
        self.weights, self.bias = random_rows(taps, 160, seed=1), random_rows(1, 160, seed=2)[0]
        size = (taps - 1) * 160 * 4
        state = _native.CachePart(np.full((4, size), 255, np.uint8), 0, 1, 0, 0, size)
        self._plan = _native.Plan(isa, 2)
        self._plan.convolution("", 0, 1, self.weights, self.bias, state, **options)

    def run(self, rows, sequences, threads=2):
        """Each sequence is its start, its length, its table and its states' ends."""
        out = np.empty((len(rows), 160), np.float32)
        arguments = [([0] * count, start, [table], ends) for start, count, table, ends in sequences]
        self._plan.run(_native.Pool(threads), {0: out, 1: rows}, arguments)
        return out


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_the_convolution_however_it_is_cut(isa, taps):
    convolver, x = Convolver(isa, taps), random_rows(50, 160)
    whole = convolver.run(x, [(0, 50, [-1], [])])
    earlier = np.pad(x.astype(float), [(taps - 1, 0), (0, 0)])
    terms = [earlier[tap : tap + 50] * convolver.weights[tap] for tap in range(taps)]
    np.testing.assert_allclose(whole, convolver.bias + sum(terms), atol=1e-4)

    for length, threads in [(1, 1), (2, 2), (11, 3), (30, 3)]:
        for start in range(0, 50, length):
            rows = x[start : start + length]
            in_place = (start, len(rows), [0 if start else -1, 0], [start + len(rows)])
            found = convolver.run(rows, [in_place], threads)
            assert np.array_equal(found, whole[start : start + length])


def test_a_convolution_with_gates_and_an_activation(isa):
    x = random_rows(30, 3 * 160)
    input_gate, output_gate, signal = np.split(x, 3, axis=1)
    plain = Convolver(isa, 3).run(input_gate * signal, [(0, 30, [-1], [])]).astype(float)
    fused = Convolver(isa, 3, gated=True, activation=Activation.TANH)
    found = fused.run(x, [(0, 11, [-1, 0], [11]), (11, 19, [0], [])])
    np.testing.assert_allclose(found, np.tanh(plain) * output_gate, atol=1e-5)


def test_a_sequence_starts_from_a_state_that_is_saved_in_the_same_step(isa):
    convolver, x = Convolver(isa, 3), random_rows(50, 160)
    sequences = [(0, 50, [-1, 2, 1], [20, 50]), (20, 30, [2, 3], [50])]
    found = convolver.run(np.concatenate([x, x[20:]]), sequences)
    assert np.array_equal(found[50:], found[20:50])
    with pytest.raises(ValueError, match="does not cover"):
        convolver.run(x, [(20, 50, [-1, 3], [70])])
