"""A sequence's logits are bit-identical whatever happens around it."""

import itertools
import random

import numpy as np
import pytest

from tests.support.families import FAMILIES
from tests.support.families.base import Family
from tests.support.in_process import open_backend
from tests.support.stepping import Counts, Stepper, logits_alone

QUANTS = ["q4", "q8", "f16", "f32"]
TWINS = FAMILIES | {
    "qwen3": Family(
        "qwen3", head_dim=40, use_sliding_window=True, sliding_window=70, max_window_layers=1
    ),
}
# A quantization changes the products and the cache, which all families share. So the families take
# them in turn, and only a dense model and a mixture of experts take them all.
CASES = sorted(
    {*zip(TWINS, itertools.cycle(QUANTS)), *itertools.product(["qwen3", "granitemoe"], QUANTS)}
)
OTHER_CACHES = [("qwen3", "q8", "q8"), ("gemma4", "f32", "q8"), ("gpt_oss", "q4", "f32")]


@pytest.mark.parametrize(
    ("family", "quant", "kv"), [(*each, None) for each in CASES] + OTHER_CACHES
)
def test_neighbours_chunks_threads_cache_hits_preemption_and_drafts(tmp_path, family, quant, kv):
    backend = open_backend(TWINS[family].save(tmp_path), quant, kv=kv)
    fewest_pages = backend.cache_layout.pages_to_run(320)
    backend.load(2 * fewest_pages, 4, id)
    counts = Counts()
    for seed in range(8):
        rng = random.Random(seed)
        shared = rng.choices(range(600), k=200)
        texts = [
            shared[: rng.randrange(200)] + rng.choices(range(600), k=rng.randint(2, 120))
            for _ in range(6)
        ]
        backend.use_threads(1)
        alone = {tuple(text): logits_alone(backend, text) for text in texts}

        def check(text, position, row, alone=alone, seed=seed):
            assert np.array_equal(row, alone[tuple(text)][position]), (seed, position)

        stepper = Stepper(backend, rng.randint(fewest_pages, 2 * fewest_pages), rng, check, counts)
        for text in texts:
            stepper.add(text, rng.randint(1, len(text)), scored=rng.choice([1, 40]))
        while stepper.texts:
            backend.use_threads(rng.randint(1, 4))
            stepper.step(rng.choice([1, 5, 33, 500]), rng.randint(1, 50))
        assert stepper.cache.use().used == 0
    assert min(counts.reused, counts.preemptions, counts.accepted, counts.rejected) > 0


def test_seeded_samples_survive_a_crowded_cache(session, tiny):
    options = {"max_tokens": 150, "temperature": 1, "seed": 7, "logprobs": 0, "ignore_eos": True}
    prompts = [[*range(10, 80), number] for number in range(8)]
    roomy = session.text(tiny, threads=1)
    crowded = session.text(tiny, cache_tokens=320, threads=3)
    together = crowded.generate(prompts, **options)
    assert [each.choices for each in together] == [
        roomy.generate(each, **options).choices for each in prompts
    ]
    assert crowded.statistics().preemptions > 0
    assert crowded.statistics().mean_batch_size > 1
    assert together[-1].usage.cached_tokens == 70
