"""Paged attention against a slow twin in float64, on every instruction set that is here."""

import numpy as np
import pytest

from inferry import _native
from inferry.backends.native import panels

pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())


def attend(
    isa, qkv, heads, kv_heads, bits, window, gain, frequencies, chunks, threads=2, stale=255
):
    count, size = len(qkv), qkv.shape[2]
    # A block takes two pages, and the layer lies at an offset in the second.
    pages = np.random.default_rng(0).permutation(2 * (count // 32 + 3)).tolist()
    layer_bytes = kv_heads * _native.head_bytes(size, bits)
    # What earlier sequences left in a page must not show.
    memory = np.resize(np.array(stale, np.uint8), (len(pages), 64 + layer_bytes))
    cache = _native.CachePart(memory, 0, 2, 1, 64, layer_bytes)
    norm = None if gain is None else _native.Norm(gain, 1e-6)
    plan, pool = _native.Plan(isa, 3), _native.Pool(threads)
    plan.rotary_table("table", 2, frequencies, 1.0)
    plan.attention(
        "attention", 0, 1, 2, cache, bits, heads, kv_heads, size, size**-0.5, window, norm, norm
    )
    flat = qkv.reshape(count, -1)
    flat = panels.pad(flat, count, panels.padded(flat.shape[1]))
    out = np.empty((count, panels.padded(heads * size)), np.float32)
    for start in range(0, count, chunks):
        rows = slice(start, start + chunks)
        tokens = [0] * len(out[rows])
        behind = 2 * (max(0, start + 1 - window) // 32) if window else 0
        table = [-1] * behind + pages[behind:]
        plan.run(pool, {0: out[rows], 1: flat[rows]}, [(tokens, start, [table], [])])
    return out[:, : heads * size].reshape(count, heads, size)


def twin(qkv, heads, kv_heads, window, gain, frequencies):
    positions, size = np.arange(len(qkv)), qkv.shape[2]
    angles = (positions.astype(np.float32)[:, None] * frequencies).astype(float)[:, None]

    def rotate(x):
        if gain is not None:
            x = x / np.sqrt(np.square(x).mean(2, keepdims=True) + 1e-6) * gain
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], 2)

    queries, keys, values = np.split(qkv.astype(float), [heads, heads + kv_heads], 1)
    keys, values = (np.repeat(x, heads // kv_heads, 1) for x in (rotate(keys), values))
    scores = np.einsum("qhd,khd->hqk", rotate(queries), keys) / np.sqrt(size)
    distance = positions[:, None] - positions
    scores[:, (distance < 0) | (distance >= (window or len(qkv)))] = -np.inf
    weights = np.exp(scores - scores.max(2, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), values)


# The twin rounds nothing. Rounding keys and values to float16 would cost up to 2e-3, and one step
# of a byte is about 2e-2 here.
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 4e-2), (16, 1e-3), (32, 1e-5)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "normed"),
    [(1, 1, 2, None, False), (6, 2, 64, None, False), (7, 1, 20, 45, True), (4, 4, 80, 130, False)],
)
def test_matches_the_twin_however_it_is_cut(
    isa, bits, tolerance, heads, kv_heads, size, window, normed
):
    rng = np.random.default_rng(size)
    qkv = rng.normal(size=(301, heads + 2 * kv_heads, size)).astype(np.float32)
    gain = rng.uniform(0.5, 1.5, size).astype(np.float32) if normed else None
    frequencies = np.geomspace(1, 1e-4, size // 2, dtype=np.float32)
    case = (qkv, heads, kv_heads, bits, window, gain, frequencies)
    whole = attend(isa, *case, chunks=301)
    expected = twin(qkv, heads, kv_heads, window, gain, frequencies)
    np.testing.assert_allclose(whole, expected, atol=tolerance)
    for chunks, threads in [(1, 2), (1, 1), (7, 3), (129, 2)]:
        assert np.array_equal(attend(isa, *case, chunks=chunks, threads=threads), whole)


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize(("heads", "size", "window"), [(1, 256, None), (29, 32, 1), (5, 96, 128)])
def test_no_bit_depends_on_what_the_pages_held(isa, bits, heads, size, window):
    rng, frequencies = np.random.default_rng(size), np.zeros(size // 2, np.float32)
    qkv = rng.normal(size=(140, heads + 2, size)).astype(np.float32)
    case = (qkv, heads, 1, bits, window, None, frequencies)
    clean = attend(isa, *case, chunks=140, stale=0)
    lowest_words, infinities = [0, 128], [0, 0, 128, 127]
    for stale in (lowest_words, infinities, rng.integers(0, 256, 1001)):
        assert np.array_equal(attend(isa, *case, chunks=9, threads=1, stale=stale), clean)


def test_sinks_growth_partial_rotation_and_normed_keys_as_values(isa):
    rng, count, size = np.random.default_rng(1), 140, 32
    qk = rng.normal(size=(count, 3, size)).astype(np.float32)
    sinks, frequencies = np.array([2.5, -1], np.float32), np.array([1, 0.1, 0.01], np.float32)
    layer_bytes = _native.head_bytes(size, 32)
    cache = _native.CachePart(np.zeros((5, layer_bytes), np.uint8), 0, 1, 0, 0, layer_bytes)
    options = {"rotated": 6, "sinks": sinks, "scale_growth": (0.3, 50), "keys_as_values": True}
    norm = _native.Norm(np.ones(size, np.float32), 1e-6)
    plan, found = _native.Plan(isa, 3), np.empty((count, 2 * size), np.float32)
    plan.rotary_table("", 2, frequencies, 1.0)
    plan.attention("", 0, 1, 2, cache, 32, 2, 1, size, 0.2, value_norm=norm, **options)
    sequence = ([0] * count, 0, [[*range(5)]], [])
    plan.run(_native.Pool(2), {0: found, 1: qk.reshape(count, -1)}, [sequence])

    positions = np.arange(count)
    turned = (qk[..., :3] + 1j * qk[..., 3:6]) * np.exp(1j * positions[:, None, None] * frequencies)
    rotated = np.concatenate([turned.real, turned.imag, qk[..., 6:]], 2)
    scales = 0.2 * (1 + 0.3 * np.log1p(positions // 50))
    scores = np.einsum("qhd,kd,q->hqk", rotated[:, :2], rotated[:, 2], scales)
    weights = np.tril(np.exp(scores))
    weights /= weights.sum(2, keepdims=True) + np.exp(sinks)[:, None, None]
    values = qk[:, 2] / np.sqrt(np.square(qk[:, 2]).mean(1, keepdims=True) + 1e-6)
    expected = np.einsum("hqk,kd->qhd", weights, values)
    np.testing.assert_allclose(found, expected.reshape(count, -1), atol=2e-5)


def test_selected_queries_get_what_they_would_among_all(isa):
    qkv = np.random.default_rng(2).normal(size=(200, 4 * 32)).astype(np.float32)
    layer_bytes = _native.head_bytes(32, 16)
    cache = _native.CachePart(np.zeros((8, layer_bytes), np.uint8), 0, 1, 0, 0, layer_bytes)
    sequences = [([0] * 150, 0, [[0, 1, 2, 3, 4]], []), ([0] * 50, 0, [[5, 6]], [])]
    rows = [3, 147, 148, 149, 150, 151, 199]  # A run of them crosses into the next sequence.
    shape = (cache, 16, 2, 1, 32, 0.2, 40)
    plan = _native.Plan(isa, 4)
    plan.attention("", 0, 1, -1, *shape)
    plan.attention("", 2, 3, -1, *shape, shares_cache=True, selected=True)
    whole, few = np.empty((200, 64), np.float32), np.empty((len(rows), 64), np.float32)
    plan.run(_native.Pool(2), {0: whole, 1: qkv, 2: few, 3: qkv[rows]}, sequences, rows)
    assert np.array_equal(few, whole[rows])


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_extreme_scores_pick_one_value(isa, bits):
    qkv = np.zeros((200, 3, 32), np.float32)
    qkv[:, 0], qkv[:, 1], qkv[:, 2] = 1e4, -6e4, np.arange(200)[:, None]
    qkv[70, 1] = 6e4
    found = attend(isa, qkv, 1, 1, bits, None, None, np.zeros(16, np.float32), chunks=200)
    assert np.all(np.isfinite(found))
    np.testing.assert_allclose(found[70:], 70, rtol=1e-5)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_a_whole_span_of_the_largest_weights_and_values_does_not_overflow(isa, bits):
    qkv = np.zeros((300, 3, 32), np.float32)
    qkv[:, 0], qkv[:, 1], qkv[:, 2] = 1, 1, -1e6
    found = attend(isa, qkv, 1, 1, bits, None, None, np.zeros(16, np.float32), chunks=300)
    np.testing.assert_allclose(found, -1e6, rtol=1e-5)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 2e-2), (16, 1e-3)])
def test_outlying_channels_and_values_of_any_size_cost_little(isa, bits, tolerance):
    rng, frequencies = np.random.default_rng(3), np.zeros(32, np.float32)
    qkv = rng.normal(size=(260, 3, 64)).astype(np.float32)
    qkv[:, 1, 5] += 15  # As a bias of the keys does.
    qkv[:, 2] *= 10 ** rng.uniform(-4, 3, (260, 1))
    qkv[0, 1] += 3 * qkv[:, 0].mean(0)
    qkv[0, 2] = 0  # A first token often takes attention, and gives nothing.
    found = attend(isa, qkv, 1, 1, bits, None, None, frequencies, chunks=260)
    expected = twin(qkv, 1, 1, None, None, frequencies)
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("part", [1, 2])
def test_a_key_or_value_that_is_not_a_number_shows_in_later_rows(isa, bits, part):
    qkv = np.random.default_rng(4).normal(size=(140, 3, 32)).astype(np.float32)
    qkv[40, part, 3] = np.nan
    found = attend(isa, qkv, 1, 1, bits, None, None, np.zeros(16, np.float32), chunks=1)
    assert np.isnan(found).any((1, 2)).tolist() == [False] * 40 + [True] * 100


@pytest.mark.parametrize("size", [21, 64])
def test_with_no_cache_each_token_sees_its_whole_segment(isa, size):
    lengths, heads = [1, 150, 33], 3
    qkv = np.random.default_rng(size).normal(size=(sum(lengths), 3, heads, size)).astype(np.float32)
    plan = _native.Plan(isa, 2)
    plan.attention("attention", 0, 1, -1, None, 32, heads, heads, size, size**-0.5)
    flat = panels.pad(qkv.reshape(len(qkv), -1), len(qkv), panels.padded(3 * heads * size))
    out = np.empty((len(qkv), panels.padded(heads * size)), np.float32)
    plan.run(_native.Pool(2), {0: out, 1: flat}, [([0] * n, 0, [], []) for n in lengths])
    cuts = np.cumsum(lengths)[:-1]
    for found, part in zip(np.split(out, cuts), np.split(qkv.astype(float), cuts), strict=True):
        weights = np.exp(np.einsum("qhd,khd->hqk", part[:, 0], part[:, 1]) / np.sqrt(size))
        expected = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), part[:, 2])
        np.testing.assert_allclose(
            found[:, : heads * size], expected.reshape(len(part), -1), atol=1e-5
        )


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 1e-3), (32, 1e-5)])
@pytest.mark.parametrize(
    ("causal", "window", "biased"),
    [(False, 65, False), (False, 1, False), (False, None, True), (True, 40, True)],
)
def test_windows_causality_and_a_bias_with_no_cache(isa, bits, tolerance, causal, window, biased):
    rng, lengths, longest = np.random.default_rng(5), [301, 1, 130], 301
    qkv = rng.normal(size=(sum(lengths), 8, 32)).astype(np.float32)
    bias = rng.normal(size=(4, 2 * longest - 1)).astype(np.float32) if biased else None
    plan = _native.Plan(isa, 2)
    plan.attention(
        "", 0, 1, -1, None, bits, 4, 2, 32, 0.2, window, causal=causal, distance_bias=bias
    )
    out = np.empty((len(qkv), 4 * 32), np.float32)
    sequences = [([0] * length, 0, [], []) for length in lengths]
    plan.run(_native.Pool(2), {0: out, 1: qkv.reshape(len(qkv), -1)}, sequences)
    cuts = np.cumsum(lengths)[:-1]
    for found, part in zip(np.split(out, cuts), np.split(qkv.astype(float), cuts), strict=True):
        keys, values = np.repeat(part[:, 4:6], 2, 1), np.repeat(part[:, 6:], 2, 1)
        scores = 0.2 * np.einsum("qhd,khd->hqk", part[:, :4], keys)
        ahead = np.arange(len(part)) - np.arange(len(part))[:, None]
        if biased:
            scores += bias[:, ahead + longest - 1]
        scores[:, (abs(ahead) >= (window or longest)) | (causal & (ahead > 0))] = -np.inf
        weights = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
        expected = np.einsum("hqk,khd->qhd", weights, values).reshape(len(part), -1)
        np.testing.assert_allclose(found, expected, atol=2 * tolerance)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ([0, 1], "does not cover"),
        ([-1, -1, 2], "does not cover"),
        ([-1, 1, 4], "outside the cache"),
    ],
)
def test_a_table_that_lacks_a_page_in_the_window_is_refused(isa, table, words):
    size = _native.head_bytes(32, 16)
    cache = _native.CachePart(np.zeros((4, size), np.uint8), 0, 1, 0, 0, size)
    plan = _native.Plan(isa, 2)
    plan.attention("attention", 0, 1, -1, cache, 16, 1, 1, 32, 1.0, window=10)
    with pytest.raises(ValueError, match=words):
        plan.run(_native.Pool(1), {1: np.zeros((1, 96), np.float32)}, [([0], 70, [table], [])])
