"""Packed matrices of every format, with the weights that they stand for."""

import numpy as np

from inferry import _native
from inferry.backends.native import panels
from inferry.checkpoints.coding import Coded, Format, dtype_of

POOL = _native.Pool(2)

# One for each kind of block that a file may have.
CODES = {
    "q4": panels.Q4,
    "q8": panels.Q8,
    "signs": Format("codes", "float16", 1, 1, 128),
    "1 bit with offsets": Format("codes", "bfloat16", 1, 0, 32, offsets=True),
    "ternary by 64": Format("codes", "float16", 2, 1, 64),
    "ternary by 256": Format("codes", "float16", 2, 1, 256),
    "ternary by rows": Format("codes", "float32", 2, 1, 256, row_scaled_input=True),
    "2 bits with nibbles": Format("codes", "float16", 2, 0, 256, 16, offsets=True, nibbles=True),
    "3 bits": Format("codes", "float16", 3, 4, 256, 16),
    "4 bits with multipliers": Format("codes", "float16", 4, 0, 256, 32, offsets=True),
    "5 bits with multipliers": Format("codes", "float16", 5, 0, 256, 32, offsets=True),
    "narrow levels with multipliers": Format(
        "codes", "float16", 4, 0, 256, 32, levels=tuple(range(-15, 16, 2))
    ),
    "5 bits": Format("codes", "float16", 5, 16, 32),
    "6 bits": Format("codes", "float16", 6, 32, 256, 16),
    "8 bits with offsets": Format("codes", "float32", 8, 0, 64, offsets=True),
    "wide levels": Format("codes", "float16", 4, 0, 32, levels=(*range(-127, 112, 17), 127)),
    "wide levels with multipliers": Format(
        "codes", "float32", 4, 0, 256, 32, levels=tuple(range(120, -121, -16))
    ),
    "narrow levels": Format("codes", "bfloat16", 4, 0, 32, levels=(-16, *range(-14, 14, 2), 15)),
    "3 bits of levels": Format(
        "codes", "float32", 3, 0, 256, 16, levels=(-127, -25, -8, 0, 1, 8, 43, 127)
    ),
}
FLOATS = {number: Format("floats", number) for number in ("float16", "bfloat16", "float32")}
FORMATS = CODES | FLOATS | {"words": panels.WORDS}


def matrix_of(form, shape, packed):
    return _native.Matrix(panels.native_format(form), *shape, *packed)


def float_matrix(values, form=panels.F32):
    return matrix_of(form, values.shape, panels.pack(values, None, form, "portable", POOL))


def coded_matrix(coded, form):
    """The matrix, its weights, and the size of the terms that each weight is the sum of."""
    columns = coded.codes.shape[1]

    def spread(*factors):
        present = (each for each in factors if each is not None)
        return np.prod([np.repeat(f.astype(float), columns // f.shape[1], 1) for f in present], 0)

    codes = coded.codes * (2.0 if form.bits == form.zero_point == 1 else 1.0)
    if form.levels:
        codes = np.array(form.levels, float)[coded.codes]
    scales = spread(coded.scales, coded.scale_multipliers)
    offsets = spread(coded.offsets, coded.offset_multipliers) if form.offsets else 0
    matrix = matrix_of(form, codes.shape, panels.pack_coded(coded, form))
    terms = np.abs(scales) * max(2**form.bits, *form.levels, 0) + np.abs(offsets)
    return matrix, scales * (codes - form.zero_point) + offsets, terms


def random_matrix(rng, rows, columns, form):
    if form.coding != "codes":
        values = rng.normal(size=(rows, columns)).astype(np.float32)
        if form.coding == "floats":
            values = values.astype(dtype_of(form.number)).astype(np.float32)
        return float_matrix(values, form), values.astype(float), np.abs(values)
    factors = rng.normal(size=(2, rows, columns // form.block)) / 2**form.bits
    scales, offsets = factors.astype(dtype_of(form.number))
    coded = Coded(rng.integers(0, 2**form.bits, (rows, columns), np.uint8), scales)
    if form.sub_block:
        bounds = (0, 16) if form.nibbles else (-63, 64) if form.levels else (-128, 128)
        first, second = rng.integers(*bounds, (2, rows, columns // form.sub_block), np.int16)
        coded = coded._replace(
            scale_multipliers=first, offset_multipliers=second if form.offsets else None
        )
    return coded_matrix(coded._replace(offsets=offsets if form.offsets else None), form)


def multiply(isa, matrix, x, width, residual=None, pool=POOL, **options):
    plan = _native.Plan(isa, 3)
    plan.linear(
        "product",
        0,
        1,
        matrix if isinstance(matrix, list) else [matrix],
        residual=-1 if residual is None else 2,
        **options,
    )
    arrays = {0: np.empty((len(x), width), np.float32), 1: x}
    plan.run(pool, arrays if residual is None else arrays | {2: residual})
    return arrays[0]
