"""Matrix products against a slow twin in float64, on every instruction set that is here."""

import math

import numpy as np
import pytest

from inferry import _native
from inferry.backends.native import panels
from inferry.checkpoints.coding import Coded, dtype_of
from tests.native.matrices import (
    CODES,
    FLOATS,
    FORMATS,
    POOL,
    coded_matrix,
    float_matrix,
    matrix_of,
    multiply,
    random_matrix,
)

EPSILON = np.finfo(np.float32).eps
pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())


def as_int8_sees(isa, x, form):
    run = form.sub_block or (min(128, form.block) if form.bits <= 2 else 32)
    groups = x.reshape(len(x), -1, x.shape[1] if form.row_scaled_input else run)
    largest = np.abs(groups).max(2, keepdims=True)
    if isa == "avx2" and form.levels and (form.bits == 3 or max(form.levels) >= 16):
        pairs = np.abs(groups[..., ::2] + groups[..., 1::2]).max(2, keepdims=True)
        weight = np.float32(127) / np.float32(32767 // (max(form.levels) + 128) - 1)
        largest = np.maximum(largest, pairs * weight)
    scales = largest * np.float32(1 / 127)
    if isa == "avx2" and form.sub_block and not form.nibbles:  # They are eighths of a block's.
        by_block = largest.reshape(len(x), -1, form.block // run)
        units = by_block.max(2, keepdims=True) / np.float32(8)
        multipliers = np.ceil(by_block / np.where(units > 0, units, np.float32(1))).clip(1, 8)
        scales = (multipliers * (units * np.float32(1 / 127))).reshape(largest.shape)
    levels = np.rint(groups * (1 / np.where(scales > 0, scales, np.float32(1))))
    return (levels.astype(float) * scales).reshape(x.shape)


def assert_product(isa, found, x, weights, terms, form):
    """A float sum of n terms is off by at most n roundings of the sum of their sizes."""
    x = as_int8_sees(isa, x, form) if form.coding == "codes" else x.astype(float)
    bound = (x.shape[1] + 2) * EPSILON * (np.abs(x) @ terms.T)
    if form.coding == "words":  # Each side's rounding is at most half a step a value.
        lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=1))
        bound += lengths * np.sqrt(x.shape[1]) / 32766
    assert np.all(np.abs(found - x @ weights.T) <= bound)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "blocks"), [(32, 1), (96, 5)])
def test_every_tile_matches_the_twin_and_every_other_tile(isa, name, outputs, blocks):
    rng, form = np.random.default_rng(blocks), FORMATS[name]
    columns = blocks * (form.block or 32)
    matrix, weights, terms = random_matrix(rng, outputs, columns, form)
    x = rng.normal(size=(131, columns)).astype(np.float32)
    x[3] = 0
    whole = multiply(isa, matrix, x, outputs)
    assert_product(isa, whole, x, weights, terms, form)
    for rows in (*range(1, 14), 23, 24, 25, 47):
        part = multiply(isa, matrix, x[rows : 2 * rows], outputs, pool=_native.Pool(1 + rows % 3))
        assert np.array_equal(part, whole[rows : 2 * rows])


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_extreme_inputs_do_not_saturate(isa, name, rows):
    form = CODES[name]
    ones = np.ones((32, 256 // form.block), dtype_of(form.number))
    largest = 8 if form.nibbles else 32 if form.levels else -128  # The sums stay exact as floats.
    multipliers = np.full((32, 256 // form.sub_block), largest) if form.sub_block else None
    offsets = (ones, multipliers) if form.offsets else (None, None)
    for code in (0, 2**form.bits - 1):
        codes = np.full((32, 256), code, np.uint8)
        matrix, weights, terms = coded_matrix(
            Coded(codes, ones, offsets[0], multipliers, offsets[1]), form
        )
        for value in (-127, 127):
            x = np.full((rows, 256), value, np.float32)
            expected = as_int8_sees(isa, x, form) @ weights.T
            if np.array_equal(as_int8_sees(isa, x, form), x):
                assert np.array_equal(multiply(isa, matrix, x, 32), expected)
            else:  # The scale has left room for pairs, and so is not 1.
                assert_product(isa, multiply(isa, matrix, x, 32), x, weights, terms, form)


@pytest.mark.parametrize("columns", [32, 4096])
def test_words_cannot_overflow_and_survive_outliers(isa, columns):
    rows = np.random.default_rng(6).normal(size=(32, columns)).astype(np.float32)
    rows[0], rows[1], rows[2, 7], rows[3] = 1, -1e15, 500, np.eye(columns)[5]
    found = multiply(isa, float_matrix(rows, panels.WORDS), rows, 32)  # Each row meets itself.
    assert_product(isa, found, rows, rows.astype(float), np.abs(rows), panels.WORDS)


def test_the_largest_words_of_both_sides_meet_in_any_two_columns(isa):
    lone = np.vstack([np.eye(32), -np.eye(32)]).astype(np.float32)
    found = multiply(isa, float_matrix(lone, panels.WORDS), lone, 64)
    expected = np.kron([[1, -1], [-1, 1]], np.eye(32))
    np.testing.assert_allclose(found, expected, rtol=4 * EPSILON)


def test_parts_of_different_formats_stand_side_by_side(isa):
    rng = np.random.default_rng(7)
    parts = [random_matrix(rng, 64, 256, FORMATS[name])[0] for name in ("6 bits", "float16", "q4")]
    x, bias, residual = (
        rng.normal(size=shape).astype(np.float32) for shape in ((5, 256), 192, (5, 192))
    )
    alone = np.hstack([multiply(isa, part, x, 64) for part in parts])
    assert np.array_equal(
        multiply(isa, parts, x, 192, residual, bias=bias), residual + (alone + bias)
    )


def test_norm_bias_gate_and_residual(isa):
    rng = np.random.default_rng(0)
    x, gain = (rng.normal(size=shape).astype(np.float32) for shape in ((7, 70), 70))
    gate, up = rng.normal(size=(2, 64, 96)).astype(np.float32)
    gate_bias, up_bias, residual = (
        rng.normal(size=shape).astype(np.float32) for shape in (64, 64, (7, 64))
    )
    found = multiply(
        isa,
        float_matrix(panels.interleave(gate, up)),
        panels.pad(x, 7, 96),
        64,
        residual,
        norm=_native.Norm(gain, 1e-5),
        bias=panels.interleave(gate_bias, up_bias),
        activation=_native.Activation.SILU,
        gated=True,
    )
    normed = x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + 1e-5) * gain
    gates = normed @ gate[:, :70].T + gate_bias
    expected = gates / (1 + np.exp(-gates)) * (normed @ up[:, :70].T + up_bias) + residual
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def test_layer_norm(isa):
    rng = np.random.default_rng(5)
    x, gain, bias = (rng.normal(3, 2, shape).astype(np.float32) for shape in ((6, 45), 45, 45))
    plan, found = _native.Plan(isa, 2), np.empty((2, 160), np.float32)
    plan.normalize("norm", 0, 1, _native.Norm(gain, 1e-6, bias), group=3)
    plan.run(POOL, {0: found, 1: panels.pad(x, 6, 64)})
    centred = x - x.mean(1, float, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-6) * gain + bias
    np.testing.assert_allclose(found, panels.pad(expected.reshape(2, 135), 2, 160), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("GELU", lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))),
        ("GELU_TANH", lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        ("RELU", lambda x: np.maximum(x, 0)),
        ("RELU_SQUARED", lambda x: np.maximum(x, 0) ** 2),
        ("TANH", np.tanh),
    ],
)
def test_activations(isa, name, twin):
    x = np.array([*np.linspace(-12, 12, 318), -1e6, 1e6], np.float32).reshape(10, 32)
    identity = float_matrix(np.eye(32, dtype=np.float32))
    found = multiply(isa, identity, x, 32, activation=_native.Activation[name])
    # The formula behind GELU is within 1e-7 of the tail, which it multiplies by x.
    np.testing.assert_allclose(
        found, twin(x.astype(float)), rtol=1e-6, atol=1e-7 if name == "GELU_TANH" else 4e-7
    )


@pytest.mark.parametrize("name", CODES | FLOATS)
def test_embedding_gives_the_exact_weights(isa, name):
    matrix, weights, terms = random_matrix(np.random.default_rng(1), 96, 512, FORMATS[name])
    plan, tokens = _native.Plan(isa, 1), [0, 95, 17, 32, 17]
    plan.embed("embed", 0, matrix)
    found = np.empty((5, 512), np.float32)
    plan.run(POOL, {0: found}, [(tokens, 0, [], [])])
    form = FORMATS[name]
    rounds_twice = form.number == "float32" and bool(form.offsets or form.sub_block)
    error = np.abs(found - weights[tokens].astype(np.float32))
    assert np.all(error <= rounds_twice * EPSILON * terms[tokens])


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_beats_plain_rounding(isa, bits):
    rows = np.random.default_rng(2).standard_t(4, (32, 512)).astype(np.float32)
    rows[0] = 0
    coded = panels.quantize(rows, np.ones(512, np.float32), bits, isa, POOL)
    groups = rows.reshape(32, -1, 32)
    step = np.abs(groups).max(2, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
    plain = np.square(np.rint(groups / step) * step - groups).sum()
    assert np.square(coded_matrix(coded, CODES[f"q{bits}"])[1] - rows).sum() < plain


@pytest.mark.parametrize("name", ["q8", "words", "ternary by rows", "6 bits"])
def test_an_input_that_is_not_finite_shows_in_the_output(isa, name):
    matrix = random_matrix(np.random.default_rng(3), 32, 256, FORMATS[name])[0]
    x = np.ones((3, 256), np.float32)
    x[0, 5], x[1, 40] = np.nan, np.inf
    assert np.isfinite(multiply(isa, matrix, x, 32)).any(1).tolist() == [False, False, True]


def test_wrong_sizes_never_reach_a_kernel(isa):
    matrix = random_matrix(np.random.default_rng(4), 32, 64, panels.Q8)[0]
    with pytest.raises(ValueError, match="width"):
        multiply(isa, matrix, np.zeros((1, 32), np.float32), 32)
    with pytest.raises(ValueError, match="wrong size"):
        matrix_of(panels.Q8, (32, 64), (np.zeros(5, np.uint8), np.zeros(128, np.uint8)))
    for change in ({"bits": 7}, {"block": 48}, {"block": 0}, {"sub_block": 16}, {"zero_point": 3}):
        with pytest.raises(ValueError, match=r"kernel|blocks|zero point"):
            panels.native_format(panels.Q8._replace(**change)).sizes(32, 192)
    plan = _native.Plan(isa, 1)
    plan.embed("embed", 0, matrix)
    with pytest.raises(ValueError, match="vocabulary"):
        plan.run(POOL, {}, [([32], 0, [], [])])
