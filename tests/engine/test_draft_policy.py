"""The draft policy and the draft model's cache, on made-up models with a made-up clock."""

import math
import random
import time
import zlib
from array import array

import numpy as np
import pytest

from inferry.backends.base import StepWork
from inferry.core.cache_layout import DRAFT_CONTEXT, DRAFT_OPENING, MOST_DRAFTING_SEQUENCES
from inferry.core.reports import BACKGROUND_KEYS, Finished
from inferry.core.sampling import Sampling
from inferry.engine.chooser import Chooser
from inferry.engine.draft import Draft
from inferry.engine.engine import Engine
from inferry.engine.run import EncodedPrompt, Run
from inferry.engine.sampler import Sampler
from inferry.engine.sequence import Sequence
from inferry.engine.speculation.cost import StepCost
from inferry.engine.speculation.policy import DraftPolicy, StepRoom
from tests.support.labels import FULL, RECURRENT, WINDOW, LabelBackend, every_layout, words

VOCABULARY = 600
# Two tokens cost 1.018 times one, and five 1.25 times.
DENSE = StepWork(products=15 * 10**8, shared_bytes=10**9)


class Clock:
    now = 0.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def number_for(*values):
    return zlib.crc32(array("q", values)) / 2**32


class Model(LabelBackend):
    """Its likeliest token follows from the last token.

    Every chunk goes through the labelled cache, which fails if any page is not as it should be.
    """

    tower = None
    hidden_size = 0
    max_context = 10**6

    def __init__(self, clock, groups, reading, computing, agreement=1.0):
        super().__init__(groups)
        self.clock, self.reading, self.computing = clock, reading, computing
        self.step_work = StepWork(int(1.5e11 * computing), int(2e10 * reading))
        self.cache_pages = self.cache_layout.pages_to_keep(2 * DRAFT_CONTEXT)
        self.agreement = agreement
        self.tokens = self.furthest = 0

    def forward(self, chunks):
        super().forward(chunks)
        count = sum(len(chunk.tokens) for chunk in chunks)
        self.tokens += count
        self.clock.now += math.hypot(self.reading, count * self.computing)
        rows = []
        for chunk in chunks:
            self.furthest = max(self.furthest, chunk.start + len(chunk.tokens))
            self._exchange_hidden(chunk)
            rows += [self._row(chunk.tokens[each - chunk.start]) for each in chunk.logit_positions]
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def _exchange_hidden(self, chunk):
        """A hidden state is the token that follows, so a head can check the one that it gets."""
        if self.hidden_size and self.agreement == 1:
            assert chunk.hidden_in[:, 0].tolist() == chunk.tokens
        if chunk.hidden_out is not None:
            tokens = chunk.tokens[-len(chunk.hidden_out) :]
            chunk.hidden_out[:, 0] = [self._row(token).argmax() for token in tokens]

    def _row(self, token):
        row = np.zeros(VOCABULARY, np.float32)
        agrees = number_for(token) < self.agreement
        row[following(token) if agrees else (following(token) + 1) % VOCABULARY] = 20
        return row


def following(token):
    return (token * 61 + 7) % VOCABULARY  # All 600 come in turn.


def text_from(token, count):
    tokens = [token]
    while len(tokens) < count:
        tokens.append(following(tokens[-1]))
    return tokens


class Reply(Run):
    """A reply whose only drafts are the draft model's."""

    def __init__(self, prompt, length, temperature=0, guide=None):
        super().__init__(EncodedPrompt(np.array(prompt), None, []), [len(prompt) - 1])
        sampler = Sampler(Sampling(temperature=temperature), 0, 0)
        options = {"scores": False, "forces": True, "drafts": False}
        self.sequence.guesser = Chooser(prompt, sampler, guide, (), length, **options)
        self.length = len(prompt) + length

    def accept(self, positions, logits):
        sequence = self.sequence
        if len(logits):
            chosen = sequence.guesser.choose(logits, sequence.draft.tokens[: len(logits) - 1])
            for index, (token, _) in enumerate(chosen.tokens):
                sequence.append(token, drafted=index < chosen.drafted)
            self.done = len(sequence.tokens) == self.length
            if not self.done:
                sequence.logit_positions.append(len(sequence.tokens) - 1)
                sequence.draft = chosen.draft
        yield from ()


class Bench:
    """A main model that reads for 45 ms a step, and a draft model that reads for 4."""

    def __init__(self, clock, agreement, groups=(FULL,), head=False, draft_reading=0.004):
        self.clock = clock
        self.main = Model(clock, list(groups), 0.045, 0.01)
        if agreement is not None:
            self.main.drafter = Model(clock, list(groups), draft_reading, 0.0006, agreement)
            self.main.drafter.hidden_size = int(head)
        self.finished = {}
        self.preemptions = 0
        self.start_engine(cache_tokens=20_000)

    def start_engine(self, cache_tokens):
        pages = self.main.cache_layout.pages_to_keep(cache_tokens)
        self.engine = Engine(self.main, pages, self._hear, lambda: None)

    def _hear(self, step_reports):
        self.preemptions += sum(step.preemptions for step in step_reports.steps)
        self.finished |= {k: each for k, each in step_reports.reports if isinstance(each, Finished)}

    def run(self, *replies):
        """The seconds that the replies took after their first tokens."""
        for key, reply in enumerate(replies):
            self.engine.add(key, 1, iter([reply]))
        while any(len(each.sequence.tokens) == each.sequence.prompt_length for each in replies):
            self.engine.step()
        began = self.clock.now
        while self.engine.step():
            pass
        for key, reply in enumerate(replies):
            assert self.finished[key].failure is None
            tokens = reply.sequence.tokens[reply.sequence.prompt_length - 1 :]
            assert tokens == text_from(tokens[0], len(tokens))
        return self.clock.now - began

    def assert_nothing_is_held(self):
        model = self.engine._drafts.model
        assert model, "the draft model failed"
        assert (model.cache.use().used, model._mirrors, model._states) == (0, {}, {})


def speedup(clock, agreement, streams=1, length=400, **options):
    plain, drafted = Bench(clock, None), Bench(clock, agreement, **options)
    seconds = [
        bench.run(*(Reply(text_from(n, 40), length) for n in range(streams)))
        for bench in (plain, drafted)
    ]
    drafted.assert_nothing_is_held()
    return seconds[0] / seconds[1]


def test_a_good_draft_model_pays_and_a_bad_or_slow_one_is_given_up(clock):
    assert speedup(clock, 0.7) > 1.55  # The best fixed length, which is 3, would give 1.62.
    assert speedup(clock, 0.0) > 0.96
    assert speedup(clock, 0.7, draft_reading=0.05) > 0.97


def test_a_full_batch_is_not_slowed(clock):
    assert speedup(clock, 0.7, streams=16, length=40) > 0.99


def test_a_model_that_was_given_up_is_taken_back_once_it_agrees(clock):
    bench = Bench(clock, 0.0)
    slow = bench.run(Reply(text_from(1, 40), 400))
    bench.main.drafter.agreement = 0.9
    assert slow / bench.run(Reply(text_from(2, 40), 400)) > 1.8


@every_layout
@pytest.mark.parametrize("head", [False, True])
def test_the_draft_models_cache_follows_its_replies(clock, groups, head):
    rng = random.Random(0)
    bench = Bench(clock, 0.8, groups, head)
    for _ in range(3):
        prompts = [
            words(rng.choice([1, 40, 700]), rng.randrange(2)) for _ in range(rng.randint(1, 3))
        ]
        bench.run(*(Reply(each, rng.randint(30, 90), rng.choice([0, 0.5])) for each in prompts))
        assert sum(each.accepted_tokens for each in bench.finished.values()) > 10
        bench.assert_nothing_is_held()


def test_a_head_gets_the_state_that_led_to_each_token(clock):
    bench = Bench(clock, 1.0, head=True)
    prompt = text_from(3, 500)
    for _ in range(2):  # The second time, the prompt comes from the cache and has no states.
        bench.run(Reply(prompt, 200))
        finished = bench.finished[0]
        assert finished.drafted_tokens == finished.accepted_tokens > 160
    bench.assert_nothing_is_held()


class Forcing:
    """A guide that forces short and long runs of tokens, to what the model would choose."""

    mask = None
    forced = None
    count = 0

    def advance(self, token):
        self.count += 1
        self.forced = following(token) if self.count % 20 in (4, 5, *range(12, 18)) else None
        return False


def test_a_head_goes_on_after_forced_tokens_and_never_from_a_wrong_drafts_states(clock):
    bench = Bench(clock, 0.7, head=True)
    head = bench.main.drafter
    forward = head.forward

    def checking(chunks):
        for chunk in chunks:
            if len(chunk.tokens) > 1:  # So they are the reply's own tokens, and no guesses.
                assert chunk.hidden_in[:, 0].tolist() == chunk.tokens
        return forward(chunks)

    head.forward = checking
    bench.run(Reply(text_from(3, 300), 300, guide=Forcing()))
    bench.assert_nothing_is_held()
    assert bench.finished[0].accepted_tokens > 60
    assert head.tokens < DRAFT_OPENING + 2 * 300


def test_a_draft_model_reads_only_the_end_of_a_long_prompt_and_only_if_that_pays(clock):
    bench, prompt = Bench(clock, 1.0), words(1200, 0)
    drafter = bench.main.drafter
    bench.run(Reply(prompt, 6))
    assert drafter.tokens == 0
    bench.run(Reply(prompt, 60))
    assert DRAFT_OPENING < drafter.tokens < 2 * DRAFT_OPENING + 60
    drafter.tokens = 0
    bench.run(Reply(prompt, 60))
    assert 0 < drafter.tokens < 100  # Its own cache has the prompt's end.
    bench.assert_nothing_is_held()


def test_a_draft_model_goes_on_past_its_own_context(clock, monkeypatch):
    monkeypatch.setattr(Model, "max_context", 200)
    bench = Bench(clock, 1.0)
    bench.run(Reply([1], 700))
    assert bench.finished[0].accepted_tokens > 580
    assert bench.main.drafter.furthest <= 200
    bench.assert_nothing_is_held()


@pytest.mark.parametrize("head", [False, True])
def test_background_replies_leave_the_draft_model_to_others(clock, head):
    bench = Bench(clock, 1.0, head=head)
    bench.main.computing = 0.001  # So that drafts pay for the whole of the background job.
    replies = [Reply(text_from(n, 40), 500) for n in range(MOST_DRAFTING_SEQUENCES)]
    bench.engine.add(BACKGROUND_KEYS, len(replies), iter(replies))
    for _ in range(15):
        bench.engine.step()
    bench.engine.add(0, 1, iter([Reply(text_from(100, 40), 100)]))
    while 0 not in bench.finished:
        bench.engine.step()
    assert bench.finished[0].accepted_tokens > 70
    bench.engine.cancel(BACKGROUND_KEYS)
    bench.assert_nothing_is_held()


@pytest.mark.parametrize("groups", [[FULL], [RECURRENT, WINDOW, FULL]])
@pytest.mark.parametrize("head", [False, True])
def test_drafts_outlive_preemptions_cancellations_and_failed_steps(clock, groups, head):
    rng = random.Random(1)
    bench = Bench(clock, 0.8, groups, head)
    drafter = bench.main.drafter
    drafter.cache_pages = drafter.cache_layout.pages_to_keep(400)
    bench.start_engine(cache_tokens=300)
    forward = bench.main.forward

    def unreliable(chunks):
        logits = forward(chunks)
        if rng.random() < 0.01:
            raise MemoryError
        return logits

    bench.main.forward = unreliable
    replies = {}
    for key in range(16):
        replies[key] = Reply(text_from(rng.randrange(3), rng.choice([1, 40, 150])), 90)
        bench.engine.add(key, 1, iter([replies[key]]))
        for _ in range(rng.choice([0, 5, 100])):
            bench.engine.step()
        if rng.random() < 0.2:
            bench.engine.cancel(rng.choice(list(replies)))
    while bench.engine.step():
        pass
    for reply in replies.values():
        tokens = reply.sequence.tokens
        assert tokens == text_from(tokens[0], len(tokens))
    failures = [each.failure for each in bench.finished.values() if each.failure]
    assert 0 < len(failures) < 10
    assert sum(each.accepted_tokens for each in bench.finished.values()) > 100
    assert bench.preemptions > 0
    bench.assert_nothing_is_held()


def test_a_draft_model_that_fails_costs_no_reply(clock, caplog):
    bench = Bench(clock, 1.0)
    bench.main.drafter.forward = lambda chunks: np.full((len(chunks), VOCABULARY), np.nan)
    bench.run(Reply([1], 50))
    assert caplog.text.count("the draft model failed") == 1


def checked(work, chances, sequences=1):
    sequence = Sequence([0], [], prompt_length=1, draft=Draft([7] * len(chances), chances))
    return DraftPolicy(work).plan([sequence], StepRoom(sequences, 512))[sequence]


def test_fewer_tokens_are_checked_where_they_are_unlikely_or_dear():
    chances = [0.9**count for count in range(1, 17)]
    assert checked(DENSE, [1.0] * 16, sequences=64) == 16
    assert checked(DENSE, chances) > checked(DENSE, chances, sequences=8) > 0
    assert checked(DENSE, chances, sequences=64) == checked(DENSE, [0.01]) == 0
    experts = StepWork(15 * 10**8, 2 * 10**8, own_bytes=8 * 10**8, own_pool_bytes=128 * 10**8)
    assert (checked(DENSE, [0.5]), checked(experts, [0.5]), checked(experts, [0.9])) == (1, 0, 1)


def test_a_steps_cost_is_learnt_through_noise_and_pauses():
    rng, cost = random.Random(0), StepCost(DENSE)
    for _ in range(400):
        tokens = rng.randint(1, 8)
        pause = 5 if rng.random() < 0.01 else 0
        cost.observe(tokens, math.hypot(0.01, 0.004 * tokens) * rng.uniform(0.9, 1.1) + pause)
    for tokens in (1, 4, 8):
        assert cost.seconds(tokens) == pytest.approx(math.hypot(0.01, 0.004 * tokens), rel=0.15)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.8, "repetition_penalty": 1.3}])
def test_a_guess_from_the_same_logits_is_the_sample(options):
    sampler = Sampler(Sampling(temperature=0.9, **options), seed=5, choice=0)
    rng, tokens = np.random.default_rng(0), [3]
    for _ in range(50):
        row = rng.normal(size=40).astype(np.float32)
        guess, probability = sampler.guess(row.copy(), tokens, None)
        tokens.append(sampler.sample(row, tokens))
        assert guess == tokens[-1]
        assert 0 < probability < 1
    assert len(set(tokens)) > 10
