"""The cache manager, over a backend whose pages only say which prefix they stand for."""

import random

import pytest

from inferry.core.cache_layout import SNAPSHOT_INTERVAL, CacheGroup, CacheLayout
from inferry.core.reports import CacheUse
from tests.support.labels import (
    FULL,
    RECURRENT,
    WINDOW,
    LabelBackend,
    every_layout,
    prefix_hashes,
    words,
)
from tests.support.stepping import Stepper


def make_stepper(groups, pages, seed=0, block_size=32):
    labels = {}

    def check(text, position, row):
        if id(text) not in labels:
            labels[id(text)] = (text, list(prefix_hashes(text)))
        assert row == labels[id(text)][1][position]

    return Stepper(LabelBackend(groups, block_size), pages, random.Random(seed), check)


def run_alone(stepper, prompt, reply=(), **fields):
    """Gives the number of tokens that were reused."""
    sequence = stepper.add([*prompt, *reply], len(prompt), **fields)
    stepper.finish()
    return sequence.reused


@every_layout
def test_random_requests_read_the_right_pages_and_leak_nothing(groups):
    totals = []
    for seed in range(6):
        rng = random.Random(seed)
        block_size = rng.choice([8, 32])
        fewest = CacheLayout(block_size, 1, groups).pages_to_run(260)
        stepper = make_stepper(groups, fewest * rng.choice([1, 1, 3]), seed, block_size)
        texts = [words(200, seed)]
        for _ in range(150):
            if rng.random() < 0.25 and len(stepper.texts) < 8:
                text = rng.choice(texts)[: rng.randrange(200)]
                texts.append(text := text + words(rng.randint(1, 60), rng.random()))
                length = rng.randint(max(1, len(text) - 70), len(text))
                fields = {"background": rng.random() < 0.2, "keeps_cache": rng.random() < 0.8}
                for _ in range(rng.choice([1, 1, 3])):
                    stepper.add(text, length, rng.choice([1, 1, 40]), **fields)
            if rng.random() < 0.03 and stepper.texts:
                stepper.remove(rng.choice(list(stepper.texts)))
            stepper.step(rng.choice([1, 5, 33, 512]), rng.randint(1, 50))
            use = stepper.cache.use()
            assert min(use.used, use.cached, use.free) >= 0
        stepper.finish()
        assert stepper.cache.use().used == 0
        stepper.cache.clear()
        assert stepper.cache.use() == CacheUse(free=stepper.pages)
        assert stepper.cache.is_empty()
        totals.append(stepper.counts)
    cases = ["reused", "preemptions", "accepted", "rejected"]
    for case in cases if RECURRENT in groups else [*cases, "copies"]:
        assert sum(getattr(counts, case) for counts in totals) > 0, case


@every_layout
@pytest.mark.parametrize("room", ["just enough to run", "ample"])
def test_a_next_turn_recomputes_at_most_64_tokens(groups, room):
    layout = CacheLayout(32, 1, groups)
    stepper = make_stepper(groups, layout.pages_to_run(1500) if room != "ample" else 2000)
    rng, seen = random.Random(0), []
    for turn in range(8):
        prompt = seen + words(rng.randint(10, 90), turn)
        reply = words(rng.randint(1, 100), -turn)
        assert len(seen) - run_alone(stepper, prompt, reply) <= 64
        # A template may trim the reply's end, or drop the reply with the generation prompt.
        seen = (prompt + reply)[: -rng.randint(1, 30)] if turn % 3 else prompt[:-9]


@every_layout
def test_an_edit_recomputes_at_most_512_tokens_before_it(groups):
    stepper = make_stepper(groups, CacheLayout(32, 1, groups).pages_to_keep(4000))
    text = words(2200, 0)
    run_alone(stepper, text[:1200], text[1200:])
    for place in (2100, 1535, 1100, 600):
        assert place - run_alone(stepper, [*text[:place], *words(20, place)]) < SNAPSHOT_INTERVAL


def test_the_third_request_to_branch_resumes_at_the_branch():
    stepper, system = make_stepper([RECURRENT, FULL], 200), words(330, 0)
    reused = [run_alone(stepper, system + words(200, seed)) for seed in (1, 2, 3)]
    assert reused == [0, 0, 320]


def test_a_long_reply_leaves_few_snapshots_and_the_oldest_are_evicted_first():
    stepper, text = make_stepper([RECURRENT], 2 * 9), words(1700, 0)
    run_alone(stepper, text[:100], text[100:])
    # The prompt's last two, those at 512, 1024 and 1536, and the reply's last two.
    assert stepper.cache.use().cached == 2 * 7
    run_alone(stepper, words(70, 1))
    assert run_alone(stepper, text) == 1696
    assert run_alone(stepper, text[:600]) == 96


def test_the_pages_of_a_window_stop_growing():
    held = []
    for length in (2000, 6000):
        stepper, text = make_stepper([WINDOW], 10_000), words(length, 0)
        run_alone(stepper, text[: length // 2], text[length // 2 :])
        held.append(stepper.counts.most_pages)
    assert held[0] == held[1] <= CacheLayout(32, 1, [WINDOW]).pages_to_run(10**6)


@every_layout
def test_a_request_that_keeps_no_cache_leaves_it_as_it_was(groups):
    stepper, shared = make_stepper(groups, 2000), words(200, 0)
    run_alone(stepper, shared)
    before = stepper.cache.use()
    private = shared + words(600, 1)
    choices = [stepper.add(private, 700, keeps_cache=False) for _ in range(2)]
    stepper.finish()
    assert [choice.reused >= 192 for choice in choices] == [True, True]
    assert stepper.cache.use() == before
    assert 192 <= run_alone(stepper, private) <= 200


def test_what_another_request_reuses_is_kept():
    stepper, text = make_stepper([FULL], 100), words(200, 0)
    stepper.add(text, 150, keeps_cache=False)
    stepper.add(text[:100], 100)
    stepper.finish()
    assert stepper.cache.use().cached == 3


@pytest.mark.parametrize("group", [WINDOW, RECURRENT])
def test_a_long_request_that_keeps_no_cache_pushes_out_no_other(group):
    layout, chat = CacheLayout(32, 1, [group]), words(300, 0)
    stepper = make_stepper([group], layout.pages_to_run(9000) + layout.pages_to_keep(300))
    run_alone(stepper, chat)
    run_alone(stepper, words(9000, 1), keeps_cache=False)
    assert run_alone(stepper, chat) >= 288


def test_blocks_that_are_computed_twice_leave_no_gap():
    """The edit has no snapshot to resume from, so it computes cached attention blocks again."""
    groups, text = [FULL, RECURRENT], words(500, 0)
    stepper = make_stepper(groups, CacheLayout(32, 1, groups).pages_to_keep(1000))
    run_alone(stepper, text)
    edited, reply = text[:400] + words(30, 1), words(560, 2)
    assert run_alone(stepper, edited, reply) == 0
    assert run_alone(stepper, edited + reply + words(5, 3)) == 960


def test_eviction_shortens_a_recurrent_prefix_and_does_not_lose_it():
    groups, chat = [FULL, RECURRENT], words(2500, 0)
    stepper = make_stepper(groups, CacheLayout(32, 1, groups).pages_to_keep(4000))
    run_alone(stepper, chat)
    run_alone(stepper, words(1900, 1))
    assert run_alone(stepper, chat) in (1024, 2048)


def test_a_pool_that_is_full_of_states_preempts_none_for_a_snapshot():
    stepper = make_stepper([RECURRENT], 2 * 6)
    for seed in range(10):
        stepper.add(words(150, seed), 40)
    stepper.finish()
    assert (stepper.counts.most_pages, stepper.counts.preemptions) == (2 * 6, 0)


def test_a_full_pool_keeps_the_snapshot_of_a_shared_system_prompt():
    large_state = CacheGroup("recurrent", pages_per_block=40)
    stepper, system = make_stepper([large_state, FULL], 40 * 8), words(200, 0)
    requests = [stepper.add(system + words(80 + seed, seed), 270) for seed in range(1, 20)]
    stepper.finish()
    assert {each.reused for each in requests[2:]} == {192}


def test_a_text_with_more_snapshots_than_fit_keeps_them_spread_and_still_has_drafts():
    stepper, text = make_stepper([RECURRENT], 2 * 20), words(16_000, 0)
    run_alone(stepper, text[:15_900], text[15_900:])
    assert stepper.counts.accepted > 0
    for place in (2100, 6200, 12_300):
        assert place - run_alone(stepper, text[:place], keeps_cache=False) < 2048
