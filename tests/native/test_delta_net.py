"""The gated DeltaNet against a slow twin in float64, on every instruction set that is here."""

import numpy as np
import pytest

from inferry import _native
from inferry.backends.native import panels

pytestmark = pytest.mark.parametrize("isa", _native.instruction_sets())
KEY_HEAD_OF = [1, 0, 1, 0, 0, 1]
HEADS, TOKENS = len(KEY_HEAD_OF), 70


class Layer:
    """Two key heads and six value heads. A state takes two pages, with three heads in each."""

    def __init__(self, isa, key_size, value_size):
        rng = np.random.default_rng(key_size)
        self.key_size, self.value_size = key_size, value_size
        widths = [4 * key_size + HEADS * value_size, HEADS * value_size, HEADS, HEADS]
        self.inputs = [rng.normal(0, 2, (TOKENS, width)).astype(np.float32) for width in widths]
        self.scales = -np.array([0.01, 0.1, 0.3, 1, 4, 90], np.float32)
        self.biases, self.gain = (
            rng.normal(size=n).astype(np.float32) for n in (HEADS, value_size)
        )
        size = _native.delta_state_bytes(key_size, value_size)
        pool = np.full((8, 3 * size), 255, np.uint8)  # What others left there must not show.
        states = [
            _native.CachePart(pool, 0, 2, head // 3, head % 3 * size, size) for head in range(HEADS)
        ]
        norm = _native.Norm(self.gain, 1e-5)
        self._plan = _native.Plan(isa, 5)
        self._plan.delta_net(
            "", 0, 1, states, 2, 3, 4, 2, key_size, KEY_HEAD_OF, self.scales, self.biases, norm
        )

    def run(self, sequences, threads=2):
        """Each sequence is its start, its end, its blocks and its states' ends."""
        rows = np.concatenate([np.arange(start, end) for start, end, *_ in sequences])
        arrays = [panels.pad(x[rows], len(rows), panels.padded(x.shape[1])) for x in self.inputs]
        out = np.full_like(arrays[1], np.nan)
        arguments = []
        for start, end, blocks, ends in sequences:
            pages = [-1 if block < 0 else 2 * block + page for block in blocks for page in (0, 1)]
            arguments.append(([0] * (end - start), start, [pages], ends))
        self._plan.run(_native.Pool(threads), dict(enumerate([out, *arrays])), arguments)
        return out

    def twin(self):
        qkv, gates, rates, decays = (x.astype(float) for x in self.inputs)
        both = qkv[:, : 4 * self.key_size].reshape(TOKENS, 2, 2, -1)[:, :, KEY_HEAD_OF]
        both /= np.sqrt(np.square(both).sum(-1, keepdims=True) + 1e-6)
        values = qkv[:, 4 * self.key_size :].reshape(TOKENS, HEADS, -1)
        decays = np.exp(self.scales * np.logaddexp(0, decays + self.biases))
        state, outputs = np.zeros((HEADS, self.key_size, self.value_size)), []
        for (query, key), value, rate, decay in zip(both, values, rates, decays, strict=True):
            state *= decay[:, None, None]
            error = (value - np.einsum("hkv,hk->hv", state, key)) / (1 + np.exp(-rate))[:, None]
            state += np.einsum("hk,hv->hkv", key, error)
            outputs.append(np.einsum("hkv,hk->hv", state, query) / np.sqrt(self.key_size))
        normed = outputs / np.sqrt(np.square(outputs).mean(-1, keepdims=True) + 1e-5) * self.gain
        return normed.reshape(TOKENS, -1) * gates / (1 + np.exp(-gates))


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (20, 37)])
def test_matches_the_twin_however_it_is_cut(isa, key_size, value_size):
    layer = Layer(isa, key_size, value_size)
    whole = layer.run([(0, TOKENS, [-1], [])])
    expected = panels.pad(layer.twin(), *whole.shape)
    np.testing.assert_allclose(whole, expected, atol=2e-3)
    assert np.std(whole - expected) < 2e-5

    for length, threads in [(1, 2), (2, 1), (17, 3)]:
        for start in range(0, TOKENS, length):
            end = min(start + length, TOKENS)
            found = layer.run([(start, end, [0 if start else -1, 0], [end])], threads)
            assert np.array_equal(found, whole[start:end])


def test_saved_states_resume_in_the_same_step_and_stay_as_they_were(isa):
    layer = Layer(isa, 32, 32)
    found = layer.run([(0, 50, [-1, 2, 1], [20, 50]), (20, TOKENS, [2, 3], [60])])
    assert np.array_equal(found[50:80], found[20:50])
    for start, block in [(20, 2), (50, 1), (60, 3)]:
        assert np.array_equal(layer.run([(start, TOKENS, [block], [])]), found[30 + start :])
    with pytest.raises(ValueError, match="does not cover"):
        layer.run([(20, 50, [2], [50])])
    with pytest.raises(ValueError, match="must rise"):
        layer.run([(20, 50, [2, 1, 3], [40, 30])])
