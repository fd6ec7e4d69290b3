"""The option `kv`: how a decoder's cache keeps keys and values."""

import random

import numpy as np
import pytest

import inferry
from inferry.core.options import ModelOptions
from inferry.service.catalog import CatalogConfig
from inferry.service.fingerprints import fingerprint
from inferry.targets.identity import row_identity
from tests.support import low_bit, twins
from tests.support.in_process import native_logits, open_backend

TOKENS = random.Random(0).choices(range(600), k=300)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return twins.save(tmp_path_factory.mktemp("twin"), "qwen3", head_dim=128)


# At q8 this is as much as rounded activations cost. At q16 a value has 32 times as many levels.
@pytest.mark.parametrize(("kv", "most"), [("q8", 0.03), ("q16", 0.03 / 32), ("f32", 1e-5)])
def test_logits_are_near_the_reference(twin, kv, most):
    logits = native_logits(twin, TOKENS, kv=kv)
    error = low_bit.relative_error(logits, twins.reference_logits(twin, TOKENS))
    assert error < most


def test_each_setting_halves_the_bytes(twin):
    sizes = {}
    for kv in ("q8", "q16", "f32"):
        backend = open_backend(twin, kv=kv)
        backend.load(1, 1, id)
        (page,) = backend.cache_memory().of_block(0, [0])
        layers_and_heads = 2 * 2
        sizes[kv] = len(page) / backend.cache_layout.block_size / layers_and_heads
    assert sizes == {"q8": 2 * 128 + 12, "q16": 2 * 256 + 12, "f32": 2 * 512}


def test_the_default_follows_the_precision_and_prompts_on_disk_follow_the_setting(twin):
    identities = {}
    for quant, kv, expected in [("q8", None, "q16"), ("q8", "q16", "q16"), ("q8", "q8", "q8")]:
        backend = open_backend(twin, quant, kv=kv)
        backend.load(1, 1, id)
        assert backend.kv == expected
        identities[kv] = backend.cache_memory().identity
    assert identities[None] == identities["q16"] != identities["q8"]
    assert open_backend(twin, "f32").kv == "f32"


def test_a_tower_is_not_affected(seeing):
    pixels = np.random.default_rng(0).integers(0, 256, (72, 72, 3), np.uint8)

    def encode(kv):
        backend = open_backend(seeing, kv=kv)
        backend.load(1, 1, id)
        embeddings.append((yield from backend.tower.encode(pixels)))

    embeddings = []
    list(encode(None))
    list(encode("q8"))
    assert np.array_equal(*embeddings)


def test_stored_results_depend_on_kv_and_not_on_a_draft(twin):
    def hashes(**values):
        options = ModelOptions.of(twin, values)
        return fingerprint(options), row_identity(CatalogConfig({"m": options}), "m")

    assert hashes() == hashes(draft=twin) == hashes(draft="none")
    assert set(hashes()).isdisjoint(hashes(kv="q8"))


def test_a_wrong_value_is_refused(twin):
    with pytest.raises(inferry.InvalidRequestError, match=r"kv must be .*q8"):
        ModelOptions.of(twin, {"kv": "f16"})
