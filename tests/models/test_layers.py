"""Layers of one model that differ in everything, and the cache that holds them."""

import random

import numpy as np
import pytest
import safetensors.numpy

from inferry import _native
from inferry.backends.native import panels
from inferry.backends.native.cache_plan import CachePlan, LayerCache
from inferry.backends.native.graph import Graph, Heads, Norm
from inferry.backends.native.loading import load_packed
from inferry.backends.native.precision import PRECISIONS
from inferry.backends.native.weights import Layout
from inferry.checkpoints.safetensors_files import list_tensors
from inferry.checkpoints.tensors import Tensors
from inferry.core.cache_layout import CacheGroup
from tests.support.stepping import Stepper

WIDTH = 48
# Each layer's heads, window and rotary base, and the layer whose keys and values it reads.
LAYERS = [
    (Heads(4, 2, 16), 40, 100.0, None),
    (Heads(3, 1, 40), None, 1e4, None),
    (Heads(2, 2, 16), 40, 100.0, 0),
    (Heads(2, 1, 40), None, 1e4, 1),
]


def input_width(heads, source):
    return heads.size * (heads.queries + (2 * heads.key_values if source is None else 0))


def frequencies(heads, base):
    return (base ** -np.linspace(0, 1, heads.size // 2)).astype(np.float32)


def random_weights():
    shapes = {"embed": (600, WIDTH)}
    for number, (heads, _, _, source) in enumerate(LAYERS):
        shapes[f"in{number}"] = (input_width(heads, source), WIDTH)
        shapes[f"out{number}"] = (WIDTH, heads.queries * heads.size)
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


class MixedBackend:
    def __init__(self, folder, weights):
        named = {f"{name}.weight": values for name, values in weights.items()}
        safetensors.numpy.save_file(named, path := folder / "model.safetensors")
        self.graph = graph = Graph(Tensors(str(path), list_tensors([path])), PRECISIONS["f32"])
        x, attended = graph.embed("embed", 600, WIDTH), []
        for number, (heads, window, base, source) in enumerate(LAYERS):
            attended.append(
                graph.attention(
                    graph.linear("in", x, {f"in{number}": input_width(heads, source)}),
                    heads,
                    rotary=graph.rotary_table(frequencies(heads, base), 1.0),
                    window=window,
                    scale=0.3,
                    keys_from=None if source is None else attended[source],
                )
            )
            x = graph.add(x, graph.linear("out", attended[-1], {f"out{number}": WIDTH}))
        graph.select_outputs(graph.soft_cap(x, 3.0))

        cache_plan, layout = CachePlan(graph.layer_caches), Layout(graph.weights.all)
        self.cache_layout, self._pool = cache_plan.layout, _native.Pool(2)
        self.pages = np.zeros((60, self.cache_layout.page_bytes), np.uint8)
        packed = load_packed(layout, graph.tensors, "f32", self._pool, 2**30, id)
        isa = _native.instruction_sets()[0]
        self._plan = graph.compile(isa, packed, cache_plan.bind(self.pages))

    def copy_page(self, source, target):
        self.pages[target] = self.pages[source]

    def forward(self, chunks):
        sequences, rows = [], []
        for chunk in chunks:
            first = sum(len(each[0]) for each in sequences) - chunk.start
            rows += [first + position for position in chunk.logit_positions]
            sequences.append((chunk.tokens, chunk.start, chunk.page_tables, []))
        out = np.empty((len(rows), panels.padded(WIDTH)), np.float32)
        self._plan.run(self._pool, {0: out}, sequences, rows)
        return out[:, :WIDTH]


def slow_twin(weights, tokens):
    x, positions, kept = weights["embed"][tokens].astype(float), np.arange(len(tokens)), []
    for number, (heads, window, base, source) in enumerate(LAYERS):
        projected = (x @ weights[f"in{number}"].T).reshape(len(x), -1, heads.size)
        turns = np.exp(1j * positions[:, None, None] * frequencies(heads, base))
        turned = (
            projected[..., : heads.size // 2] + 1j * projected[..., heads.size // 2 :]
        ) * turns
        rotated = np.concatenate([turned.real, turned.imag], 2)
        last_key = heads.queries + heads.key_values
        kept.append((rotated[:, heads.queries : last_key], projected[:, last_key:]))
        keys, values = (
            np.repeat(each, heads.queries // heads.key_values, 1)
            for each in kept[number if source is None else source]
        )
        scores = 0.3 * np.einsum("qhd,khd->hqk", rotated[:, : heads.queries], keys)
        distance = positions[:, None] - positions
        scores[:, (distance < 0) | (distance >= (window or len(x)))] = -np.inf
        shares = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
        attended = np.einsum("hqk,khd->qhd", shares, values).reshape(len(x), -1)
        x = x + attended @ weights[f"out{number}"].T
    return 3 * np.tanh(x / 3)


def test_layers_differ_in_heads_sizes_and_rotation_and_share_keys(tmp_path):
    weights, rng = random_weights(), random.Random(0)
    backend = MixedBackend(tmp_path, weights)
    assert len(backend.graph.layer_caches) == 2  # The other two keep nothing.
    first = rng.choices(range(600), k=200)
    texts = [first, first[:140] + rng.choices(range(600), k=50)]
    expected = {tuple(text): slow_twin(weights, text) for text in texts}

    def check(text, position, row):
        np.testing.assert_allclose(row, expected[tuple(text)][position], atol=1e-4)

    stepper = Stepper(backend, len(backend.pages), rng, check)
    for text in texts:
        stepper.add(text, 160)
        stepper.finish(tokens=50)
    assert stepper.counts.reused == 140


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"causal": False, "keys_from": True}, "need a cache"),
        ({"keys_from": True, "key_norm": Norm("k", 1e-6)}, "normalized by their own layer"),
        ({"keys_from": True, "window": 8}, "the same window"),
    ],
)
def test_an_argument_that_attention_would_drop_is_refused(options, words):
    graph, heads = Graph(Tensors("", {}), PRECISIONS["f32"]), Heads(1, 1, 32)
    x = graph.input(96)
    if "keys_from" in options:
        x = graph.attention(x, heads)
        options = options | {"keys_from": x}
    with pytest.raises(ValueError, match=words):
        graph.attention(x, heads, **options)


@pytest.mark.parametrize(
    "counts_and_sizes",
    [
        {CacheGroup("full"): (4, 2**15), CacheGroup("window", window=512): (22, 2**15)},
        {CacheGroup("full"): (5, 2**17), CacheGroup("window", window=1024): (29, 2**17)},
        {CacheGroup("full"): (6, 2**16), CacheGroup("recurrent"): (10, 2**14)},
    ],
    ids=["Gemma 3 1B", "Gemma 3 4B", "LFM2 1.2B"],
)
def test_pages_of_one_size_waste_little(counts_and_sizes):
    layers, least = [], 0
    for group, (count, size) in counts_and_sizes.items():
        layers += [LayerCache(group, size) for _ in range(count)]
        least += count * size * (14 if group.kind == "recurrent" else 128)
    layout = CachePlan(layers).layout
    assert least <= layout.pages_to_keep(4096) * layout.page_bytes < 1.15 * least
