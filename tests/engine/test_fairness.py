"""No job holds up another, whatever it asks for. Everything here is counted in steps."""

import itertools
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from inferry.core.cache_layout import CacheLayout
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.reports import BACKGROUND_KEYS
from inferry.engine import engine, fairness
from inferry.engine.tiles import Placed, Tile
from tests.support.labels import FULL, RECURRENT, WINDOW, LabelEngine, TextRun, every_layout, words


def choices(count, prompt, reply_length):
    return [TextRun(prompt, words(reply_length, 1000 + index)) for index in range(count)]


def pages_to_run(groups, tokens):
    return CacheLayout(32, 1, groups).pages_to_run(tokens)


NEIGHBOURS = {
    "a prompt that fills the cache": lambda: [TextRun(words(1470, 0), words(20, 1))],
    "the most choices": lambda: choices(MOST_SEQUENCES, words(40, 0), 12),
    "many prompts": lambda: [TextRun(words(100, seed), words(4, 0)) for seed in range(70)],
}


@pytest.mark.parametrize("groups", [[FULL], [WINDOW, FULL], [RECURRENT, FULL]], ids=str)
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_short_chat_starts_within_two_steps_and_then_decodes_in_each(groups, neighbour):
    for arrival, room in [(1, 1), (5, 1), (13, 1), (3, 40)]:
        bench = LabelEngine(groups, room * pages_to_run(groups, 1500))
        bench.add(1, *NEIGHBOURS[neighbour]())
        for _ in range(arrival):
            bench.engine.step()
        chat = bench.add(2, TextRun(words(60, 7), words(6, 8)))
        assert bench.step_until(lambda chat=chat: chat.rows) <= 2
        assert bench.step_until(lambda chat=chat: chat.done) <= 6 + 1  # It takes one more block.
        assert 1 in bench.unfinished
        if arrival == 5:  # What was displaced goes on with the right cache.
            bench.finish()
        assert not bench.failures


def test_a_slow_step_of_many_decodes_does_not_cut_a_short_chat_into_pieces():
    bench = LabelEngine([FULL], 1000)
    bench.add(1, *choices(MOST_SEQUENCES, words(8, 0), 100))
    bench.step_until(lambda: len(bench.scheduler.running) == MOST_SEQUENCES)
    del bench.engine._step_budget  # The engine's own, for a model on which no token is affordable.
    bench.engine._step_seconds = lambda: 0
    chat = bench.add(2, TextRun(words(60, 7), words(6, 8)))
    assert bench.step_until(lambda: chat.rows) <= 2


def test_jobs_have_equal_shares_of_a_full_batch_and_get_them_back():
    bench = LabelEngine([FULL], 1000)
    for key, count in [(1, 64), (2, 64), (3, 4)]:
        bench.add(key, *choices(count, words(8, key), 150))
        for _ in range(35):
            bench.engine.step()

    def places():
        return Counter(sequence.job for sequence in bench.scheduler.running)

    assert places()[3] == 4
    assert min(places()[1], places()[2]) >= MOST_SEQUENCES // 3
    assert max(step.sequences for step in bench.steps) == MOST_SEQUENCES
    bench.cancel(2)
    bench.cancel(3)
    bench.step_until(lambda: places() == {1: 64}, most=10)


def test_a_growing_job_preempts_its_own_choices_and_not_a_newer_chat():
    bench = LabelEngine([FULL], 24)
    bench.add(1, *choices(8, words(20, 0), 150))
    bench.engine.step()
    chat = bench.add(2, TextRun(words(20, 1), words(100, 2)))
    bench.engine.step()
    bench.step_until(lambda: chat.done or chat.sequence in bench.scheduler.waiting)
    assert chat.done
    assert sum(step.preemptions for step in bench.steps) > 0
    bench.finish()


@pytest.mark.parametrize("first_key", [1, BACKGROUND_KEYS + 1])
def test_a_job_keeps_its_drafts_while_another_waits_for_room(first_key):
    bench = LabelEngine([FULL], 20)
    agent = bench.add(first_key, TextRun(words(260, 0), words(20, 1)))
    bench.step_until(lambda: agent.rows == 2)
    waiting = bench.add(first_key + 1, TextRun(words(500, 2)))
    drafts = bench.engine._drafts
    with mock.patch.object(drafts, "plan", wraps=drafts.plan) as plan:
        bench.engine.step()
    assert list(bench.scheduler.waiting) == [waiting.sequence]
    assert plan.call_args.args[0] == [agent.sequence]


def test_long_prompts_take_turns_whatever_their_number():
    bench = LabelEngine([FULL], 1000)
    bench.add(1, *(TextRun(words(700, seed)) for seed in range(8)))
    bench.engine.step()
    other = bench.add(2, TextRun(words(1000, 9)))
    bench.step_until(lambda: other.done)
    assert sum(step.prefill_tokens for step in bench.steps) <= 2 * 1000 + fairness.TURN_TOKENS


@pytest.mark.parametrize("groups", [[FULL], [RECURRENT, FULL]], ids=str)
def test_jobs_that_take_turns_compute_a_shared_prefix_once(groups):
    bench, system = LabelEngine(groups, 1000, step_tokens=150), words(2048, 0)
    for key in (1, 2, 3):
        bench.add(key, TextRun(system + words(40, key)))
    bench.finish()
    assert sum(step.prefill_tokens for step in bench.steps) <= 2048 + 3 * 40 + 150


@pytest.mark.parametrize("pages", [40, 1000], ids=["pages are short", "tokens are short"])
def test_short_chats_without_end_do_not_starve_a_long_prompt(monkeypatch, pages):
    monkeypatch.setattr(fairness, "PATIENCE", 20)
    bench, keys = LabelEngine([FULL], pages, step_tokens=64), itertools.count(2)
    long = TextRun(words(1250, 0))
    for step in range(200):
        while len(bench.unfinished) < 6:
            key = next(keys)
            bench.add(key, TextRun(words(60, key), words(2, 0)))
        if step == 3:
            bench.add(1, long)
        bench.engine.step()
    assert long.done


def test_a_full_batch_in_the_background_yields_to_any_other_job():
    bench = LabelEngine([FULL], 70)
    bench.add(BACKGROUND_KEYS + 1, *choices(64, words(8, 0), 20))
    bench.step_until(lambda: len(bench.scheduler.running) == 64)
    long = bench.add(1, TextRun(words(1280, 1)))
    assert bench.step_until(lambda: long.done) == 10
    bench.finish()
    assert not bench.failures


def test_jobs_take_turns_at_the_tower(monkeypatch):
    class Tower:
        def encode(self, pixels):
            yield
            return np.zeros((2, 1), np.float32)

    def with_tiles(count, seed):
        tiles = [
            Placed(2 * at, 2 * at + 2, Tile(bytes([seed, at]), np.zeros(1))) for at in range(count)
        ]
        return TextRun(words(100, seed), tiles=tiles)

    clock = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(clock) * engine.STEP_SECONDS * 0.4)
    bench = LabelEngine([FULL], 100, tower=Tower())
    bench.add(1, with_tiles(40, 1))
    one_image = bench.add(2, with_tiles(1, 2))
    assert bench.step_until(lambda: one_image.done) <= 4
    bench.finish()


@every_layout
def test_random_jobs_all_end_with_the_right_pages(monkeypatch, groups):
    monkeypatch.setattr(fairness, "PATIENCE", 30)
    for module in ("engine", "scheduler"):
        monkeypatch.setattr(f"inferry.engine.{module}.MOST_SEQUENCES", 6)
    for seed in range(3):
        rng = random.Random(seed)
        pages = pages_to_run(groups, 330) * rng.choice([1, 2])
        bench, shared = LabelEngine(groups, pages, rng.choice([16, 128])), words(200, seed)
        for key in range(25):
            prompt = shared[: rng.choice([0, 0, 100, 200])] + words(rng.randint(1, 100), key)
            runs = choices(rng.choice([1, 1, 2, 7]), prompt, rng.randint(0, 25))
            bench.add(key + BACKGROUND_KEYS * (rng.random() < 0.2), *runs)
            if rng.random() < 0.15:
                bench.cancel(rng.choice(sorted(bench.unfinished)))
            for _ in range(rng.randrange(12)):
                bench.engine.step()
        bench.finish()
        assert not bench.failures
        bench.scheduler.cache.clear()
        assert bench.scheduler.cache.is_empty()
