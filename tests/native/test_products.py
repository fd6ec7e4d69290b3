"""Matrix products against a slow twin in float64, on every instruction set that is here."""

import numpy as np
import pytest

from inferry import _native
from inferry.backends.native import panels

POOL = _native.Pool(2)
EPSILON = np.finfo(np.float32).eps
pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())


def integer_matrix(codes, scales, bits):
    matrix = _native.Matrix(
        bits, *codes.shape, panels.pack_codes(codes, bits), panels.pack_columns(scales)
    )
    return matrix, (codes.astype(float) - 2 ** (bits - 1)) * np.repeat(scales.astype(float), 32, 1)


def random_matrix(rng, rows, columns, bits):
    """The matrix, and the exact values of its weights."""
    if bits <= 8:
        codes = rng.integers(0, 2**bits, (rows, columns), np.uint8)
        scales = (rng.normal(size=(rows, columns // 32)) / 2**bits).astype(np.float16)
        return integer_matrix(codes, scales, bits)
    values = rng.normal(size=(rows, columns)).astype(f"float{bits}")
    packed = panels.pack_columns(values)
    return _native.Matrix(bits, rows, columns, packed, np.empty(0, np.uint8)), values.astype(float)


def as_int8_sees(x):
    groups = x.reshape(len(x), -1, 32)
    scales = np.abs(groups).max(2, keepdims=True) * np.float32(1 / 127)
    levels = np.rint(groups * (1 / np.where(scales > 0, scales, np.float32(1))))
    return (levels.astype(float) * scales).reshape(x.shape)


def multiply(isa, matrix, x, width, residual=None, pool=POOL, **options):
    plan = _native.Plan(isa, 3)
    plan.linear("product", 0, 1, matrix, residual=-1 if residual is None else 2, **options)
    arrays = {0: np.empty((len(x), width), np.float32), 1: x}
    plan.run(pool, arrays if residual is None else arrays | {2: residual}, [], [], [], [])
    return arrays[0]


def assert_product(found, x, weights):
    """A float sum of n terms is off by at most n roundings of the sum of their sizes."""
    bound = (x.shape[1] + 2) * EPSILON * (np.abs(x) @ np.abs(weights).T)
    assert np.all(np.abs(found - x @ weights.T) <= bound)


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize(("outputs", "columns"), [(32, 32), (96, 160), (224, 992)])
def test_every_tile_matches_the_twin_and_every_other_tile(isa, bits, outputs, columns):
    rng = np.random.default_rng(bits + columns)
    matrix, weights = random_matrix(rng, outputs, columns, bits)
    x = rng.normal(size=(131, columns)).astype(np.float32)
    x[3] = 0
    whole = multiply(isa, matrix, x, outputs)
    assert_product(whole, as_int8_sees(x) if bits <= 8 else x.astype(float), weights)
    for rows in (*range(1, 14), 23, 24, 25, 47):
        part = multiply(isa, matrix, x[rows : 2 * rows], outputs, pool=_native.Pool(1 + rows % 3))
        assert np.array_equal(part, whole[rows : 2 * rows])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_extreme_inputs_do_not_saturate(isa, bits, rows):
    for code in (0, 2**bits - 1):
        codes = np.full((32, 256), code, np.uint8)
        matrix, weights = integer_matrix(codes, np.ones((32, 8), np.float16), bits)
        for value in (-127, 127):
            x = np.full((rows, 256), value, np.float32)
            assert np.array_equal(multiply(isa, matrix, x, 32), x @ weights.T)


def test_norm_bias_gate_and_residual(isa):
    rng = np.random.default_rng(0)
    x, gain = (rng.normal(size=shape).astype(np.float32) for shape in ((7, 70), 70))
    gate, up = rng.normal(size=(2, 64, 96)).astype(np.float32)
    gate_bias, up_bias, residual = (
        rng.normal(size=shape).astype(np.float32) for shape in (64, 64, (7, 64))
    )
    packed = panels.pack_columns(panels.interleave(gate, up))
    found = multiply(
        isa,
        _native.Matrix(32, 128, 96, packed, np.empty(0, np.uint8)),
        panels.pad(x, 7, 96),
        64,
        residual,
        norm=_native.Norm(gain, 1e-5),
        bias=panels.interleave(gate_bias, up_bias),
        activation=_native.Activation.SILU_GATE,
    )
    normed = x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + 1e-5) * gain
    gates = normed @ gate[:, :70].T + gate_bias
    expected = gates / (1 + np.exp(-gates)) * (normed @ up[:, :70].T + up_bias) + residual
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def test_layer_norm_and_gelu(isa):
    rng = np.random.default_rng(5)
    x, gain, bias = (rng.normal(3, 2, shape).astype(np.float32) for shape in ((6, 45), 45, 45))
    plan, found = _native.Plan(isa, 2), np.empty((2, 160), np.float32)
    plan.normalize("norm", 0, 1, _native.Norm(gain, 1e-6, bias), group=3)
    plan.run(POOL, {0: found, 1: panels.pad(x, 6, 64)}, [], [], [], [])
    centred = x - x.mean(1, float, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-6) * gain + bias
    np.testing.assert_allclose(found, panels.pad(expected.reshape(2, 135), 2, 160), atol=1e-5)

    x = np.array([*np.linspace(-12, 12, 318), -1e6, 1e6], np.float32).reshape(10, 32)
    identity = _native.Matrix(
        32, 32, 32, panels.pack_columns(np.eye(32, dtype=np.float32)), np.empty(0, np.uint8)
    )
    found = multiply(isa, identity, x, 32, activation=_native.Activation.GELU_TANH)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype(float) ** 3)))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_embedding_gives_the_exact_weights(isa, bits):
    matrix, weights = random_matrix(np.random.default_rng(1), 96, 160, bits)
    plan, tokens = _native.Plan(isa, 1), [0, 95, 17, 32, 17]
    plan.embed("embed", 0, matrix)
    found = np.empty((5, 160), np.float32)
    plan.run(POOL, {0: found}, [tokens], [0], [[0]], [])
    assert np.array_equal(found, weights[tokens])


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_beats_plain_rounding(isa, bits):
    rows = np.random.default_rng(2).standard_t(4, (32, 512)).astype(np.float32)
    rows[0] = 0
    codes, scales = panels.quantize(rows, np.ones(512, np.float32), bits, isa, POOL)
    groups = rows.reshape(32, -1, 32)
    step = np.abs(groups).max(2, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
    plain = np.square(np.rint(groups / step) * step - groups).sum()
    assert np.square(integer_matrix(codes, scales, bits)[1] - rows).sum() < plain


def test_an_input_that_is_not_finite_shows_in_the_output(isa):
    matrix, _ = random_matrix(np.random.default_rng(3), 32, 64, 8)
    x = np.ones((3, 64), np.float32)
    x[0, 5], x[1, 40] = np.nan, np.inf
    assert np.isfinite(multiply(isa, matrix, x, 32)).any(1).tolist() == [False, False, True]


def test_wrong_sizes_never_reach_a_kernel(isa):
    matrix, _ = random_matrix(np.random.default_rng(4), 32, 64, 8)
    with pytest.raises(ValueError, match="width"):
        multiply(isa, matrix, np.zeros((1, 32), np.float32), 32)
    with pytest.raises(ValueError, match="wrong size"):
        _native.Matrix(8, 32, 64, np.zeros(5, np.uint8), np.zeros(128, np.uint8))
    plan = _native.Plan(isa, 1)
    plan.embed("embed", 0, matrix)
    with pytest.raises(ValueError, match="vocabulary"):
        plan.run(POOL, {}, [[32]], [0], [[0]], [])
