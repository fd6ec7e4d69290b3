"""The scheduler, with no model."""

from inferry.core.cache_layout import CacheGroup, CacheLayout
from inferry.core.reports import CacheUse
from inferry.engine.cache.manager import CacheManager
from inferry.engine.draft import Draft
from inferry.engine.scheduler import StepBudget
from inferry.engine.sequence import Sequence
from tests.support.stepping import plain_scheduler


def make_scheduler(blocks, block_size):
    return plain_scheduler(CacheManager(CacheLayout(block_size, 1, [CacheGroup("full")]), blocks))


def add(scheduler, tokens, wanted=None, background=False):
    positions = [len(tokens) - 1] if wanted is None else list(wanted)
    sequence = Sequence(list(tokens), positions, prompt_length=len(tokens), background=background)
    scheduler.add(sequence)
    return sequence


def step(scheduler, tokens=100, outputs=100):
    chunks = scheduler.schedule(StepBudget(tokens, outputs)).chunks
    return [(chunk.start, len(chunk.tokens)) for chunk in chunks.values()]


def grow(*sequences):
    for sequence in sequences:
        sequence.logit_positions.append(len(sequence.tokens))
        sequence.tokens.append(0)


def test_a_long_prefill_is_chunked_beside_a_decode():
    scheduler = make_scheduler(20, 4)
    short, _ = add(scheduler, range(3)), add(scheduler, range(100, 120))
    assert step(scheduler, 10) == [(0, 3), (0, 7)]
    grow(short)
    assert step(scheduler, 10) == [(3, 1), (7, 10)]


def test_equal_prompts_share_one_prefill_and_keep_their_last_token():
    scheduler = make_scheduler(20, 4)
    sequences = [add(scheduler, range(12)) for _ in range(3)]
    assert step(scheduler) == [(0, 12), (8, 4), (8, 4)]
    for sequence in sequences:
        scheduler.remove(sequence)
    assert scheduler.cache.use() == CacheUse(used=0, cached=3, free=17)


def test_a_block_is_reused_only_after_the_same_prefix():
    scheduler = make_scheduler(20, 4)
    add(scheduler, [1, 1, 1, 1, 2, 2, 2, 2, 0])
    add(scheduler, [2, 2, 2, 2, 2, 2, 2, 2, 0])
    assert step(scheduler) == [(0, 9), (0, 9)]


def test_wanted_positions_are_computed_and_come_in_bounded_pieces():
    scheduler = make_scheduler(20, 4)
    add(scheduler, range(16))
    step(scheduler)
    add(scheduler, range(16), range(5, 16))
    assert step(scheduler, outputs=6) == [(4, 7)]
    assert step(scheduler, outputs=6) == [(11, 5)]


def test_the_newest_is_preempted_and_resumes_from_the_cache():
    scheduler = make_scheduler(4, 4)
    old, new = add(scheduler, range(4)), add(scheduler, range(100, 112))
    step(scheduler)
    grow(old, new)
    assert step(scheduler) == [(4, 1)]
    scheduler.remove(old)
    assert step(scheduler) == [(8, 5)]


def test_choices_copy_the_last_block_of_their_prompt_once_it_is_filled():
    scheduler = make_scheduler(20, 8)
    first, second, other = (add(scheduler, [*range(13), last]) for last in (13, 13, 99))
    assert step(scheduler) == [(0, 14)]
    grow(first)
    batch = scheduler.schedule(StepBudget(100, 100))
    assert [(chunk.start, chunk.tokens) for chunk in batch.chunks.values()] == [
        (14, [0]),
        (13, [13]),
        (13, [99]),
    ]
    pages = {each: chunk.page_tables[0][1] for each, chunk in batch.chunks.items()}
    assert batch.copies == [(pages[first], pages[each]) for each in (second, other)]


def test_a_draft_takes_spare_blocks_and_is_published_only_once_accepted():
    scheduler = make_scheduler(3, 4)
    sequence = add(scheduler, range(3))
    sequence.prompt_length = 2  # A reply's first token is not kept waiting for a draft.
    sequence.draft = Draft([*range(3, 19)], [1.0] * 16)
    assert step(scheduler) == [(0, 12)]
    for token in (3, 4):
        sequence.append(token, drafted=True)
    sequence.draft = Draft()
    grow(sequence)
    assert step(scheduler) == [(5, 1)]
    scheduler.remove(sequence)
    assert scheduler.cache.use() == CacheUse(used=0, cached=1, free=2)


def test_background_sequences_get_a_few_tokens_beside_others():
    scheduler = make_scheduler(40, 4)
    rows = [add(scheduler, [n, n], background=True) for n in range(6)]
    assert step(scheduler) == [(0, 2)] * 6
    grow(*rows)
    add(scheduler, range(200, 220), background=True)
    urgent = add(scheduler, range(100, 112))
    assert step(scheduler, 10) == [(0, 10)]
    assert step(scheduler, 10) == [(10, 2), *[(2, 1)] * 4]
    scheduler.remove(urgent)
    assert step(scheduler) == [(2, 1), (2, 1), (0, 20)]


def test_background_sequences_give_up_their_blocks_to_others():
    scheduler = make_scheduler(4, 4)
    rows = [add(scheduler, [n] * 7, background=True) for n in range(2)]
    step(scheduler)
    grow(*rows)
    urgent = add(scheduler, range(100, 108))
    assert step(scheduler) == [(0, 8), (7, 1)]
    grow(urgent, rows[0])
    assert step(scheduler) == [(8, 1)]
    assert list(scheduler.waiting) == rows


def test_a_sequence_with_no_room_is_tried_again_only_when_that_may_have_changed(monkeypatch):
    scheduler, tries = make_scheduler(6, 4), []
    running, waiting = add(scheduler, range(9)), add(scheduler, range(100, 116))
    assert step(scheduler) == [(0, 9)]
    reuse_prefix = scheduler.cache.reuse_prefix
    monkeypatch.setattr(
        scheduler.cache, "reuse_prefix", lambda *each: tries.append(each) or reuse_prefix(*each)
    )
    for position in range(9, 14):
        grow(running)
        assert step(scheduler) == [(position, 1)]
    scheduler.remove(running)
    assert step(scheduler) == [(0, 16)]
    assert tries == [(waiting, 15)]
