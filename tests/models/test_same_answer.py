"""A sequence's logits are bit-identical whatever happens around it."""

import random

import numpy as np
import pytest

from inferry.backends.base import Chunk
from inferry.backends.native.backend import NativeBackend
from inferry.checkpoints.folder import Checkpoint
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.engine.blocks import BlockCache
from inferry.engine.scheduler import Scheduler, Sequence, StepBudget
from tests.support import twins


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    fields = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
    return twins.save(tmp_path_factory.mktemp("windowed"), "qwen3", head_dim=40, **fields)


@pytest.mark.parametrize("quant", ["q4", "q8", "f16", "f32"])
def test_neighbours_chunks_threads_cache_hits_and_preemption(windowed, quant):
    backend = NativeBackend(
        Checkpoint(str(windowed), windowed), ModelOptions(source="", quant=quant), Limits()
    )
    backend.load(16, 4, id)
    hits = preemptions = 0
    for seed in range(8):
        rng = random.Random(seed)
        shared = rng.choices(range(600), k=200)
        texts = [
            shared[: rng.randrange(200)] + rng.choices(range(600), k=rng.randint(2, 120))
            for _ in range(6)
        ]
        backend.use_threads(1)
        alone = [
            backend.forward([Chunk(text, 0, [*range(16)], range(len(text)))]) for text in texts
        ]

        # Each has a prompt, and gets the rest of its text a token at a time, as in a decode.
        scheduler, numbers = (
            Scheduler(BlockCache(rng.randint(10, 16), 32), NativeBackend.abilities),
            {},
        )
        for number, text in enumerate(texts):
            length = rng.randint(1, len(text))
            sequence = Sequence(
                text[:length], [*range(max(0, length - rng.choice([1, 40])), length)]
            )
            numbers[sequence] = number
            scheduler.add(sequence)
        while scheduler.running or scheduler.waiting:
            backend.use_threads(rng.randint(1, 4))
            batch = scheduler.schedule(StepBudget(rng.choice([1, 5, 33, 500]), rng.randint(1, 50)))
            for source, target in batch.copies:
                backend.copy_block(source, target)
            rows = iter(backend.forward(list(batch.chunks.values())))
            for sequence, chunk in batch.chunks.items():
                number, length = numbers[sequence], len(sequence.tokens)
                for position in chunk.outputs:
                    assert np.array_equal(next(rows), alone[number][position]), (seed, position)
                if not sequence.logit_positions and length == len(texts[number]):
                    scheduler.remove(sequence)
                elif not sequence.logit_positions:
                    sequence.tokens.append(texts[number][length])
                    sequence.logit_positions.append(length)
            preemptions += batch.preemptions
        hits += sum(sequence.reused for sequence in numbers)
        assert scheduler.cache.available == scheduler.cache.count
    assert hits > 0
    assert preemptions > 0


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
