"""Drives a scheduler and a backend as the engine does, with texts that are known beforehand."""

from dataclasses import dataclass, field

from inferry.backends.base import StepWork
from inferry.engine.cache.manager import CacheManager
from inferry.engine.draft import Draft
from inferry.engine.scheduler import Scheduler, StepBudget
from inferry.engine.sequence import Sequence
from inferry.engine.speculation.policy import DraftPolicy


def plain_scheduler(cache):
    """With no draft model."""
    return Scheduler(cache, DraftPolicy(StepWork(10**9, 10**9)))


def logits_alone(backend, tokens):
    """Every position's logits, from one chunk in an empty cache."""
    layout = backend.cache_layout
    scheduler = plain_scheduler(CacheManager(layout, layout.pages_to_keep(len(tokens))))
    scheduler.add(Sequence(list(tokens), [*range(len(tokens))], prompt_length=len(tokens)))
    batch = scheduler.schedule(StepBudget(len(tokens), len(tokens)))
    return backend.forward(list(batch.chunks.values()))


@dataclass
class Counts:
    """What happened in a run, so that a test can tell that it reached each case."""

    reused: int = 0
    copies: int = 0
    preemptions: int = 0
    accepted: int = 0
    rejected: int = 0
    most_pages: int = 0


@dataclass
class Stepper:
    """Each sequence has a prompt, and "samples" the rest of its text. Its drafts are often wrong.

    `check(text, position, row)` hears of every row of logits that follows a part of its text.
    """

    backend: object
    pages: int
    rng: object
    check: object
    counts: Counts = field(default_factory=Counts)

    def __post_init__(self):
        self.cache = CacheManager(self.backend.cache_layout, self.pages)
        self.scheduler = plain_scheduler(self.cache)
        self.texts = {}
        self._delayed = []  # Verdicts that come a step late, as those under a grammar may.

    def add(self, text, prompt_length, scored=1, **fields):
        positions = [*range(max(0, prompt_length - scored), prompt_length)]
        sequence = Sequence(text[:prompt_length], positions, prompt_length=prompt_length, **fields)
        self.texts[sequence] = text
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.counts.reused += sequence.reused or 0
        del self.texts[sequence]

    def step(self, tokens=512, logit_rows=512):
        batch = self.scheduler.schedule(StepBudget(tokens, logit_rows))
        counts = self.counts
        counts.preemptions += batch.preemptions
        counts.copies += len(batch.copies)
        counts.most_pages = max(counts.most_pages, self.cache.use().used)
        for source, target in batch.copies:
            self.backend.copy_page(source, target)
        rows = iter(self.backend.forward(list(batch.chunks.values())) if batch.chunks else [])
        verdicts, self._delayed = self._delayed, []
        for sequence, chunk in batch.chunks.items():
            text = self.texts[sequence]
            right = chunk.start
            for token, expected in zip(chunk.tokens, text[chunk.start :], strict=False):
                if token != expected:
                    break
                right += 1
            for position in chunk.logit_positions:
                row = next(rows)
                if position < right:
                    self.check(text, position, row)
            if not sequence.logit_positions:
                counts.accepted += right - len(sequence.tokens)
                counts.rejected += chunk.start + len(chunk.tokens) - right
                late = self.rng.random() < 0.1
                (self._delayed if late else verdicts).append((sequence, right))
        for sequence, right in verdicts:
            if sequence in self.texts:
                self._go_on(sequence, right)

    def finish(self, **budget):
        for _ in range(100_000):
            if not self.texts:
                return
            self.step(**budget)
        raise AssertionError("the sequences make no progress")

    def _go_on(self, sequence, right):
        text, rng = self.texts[sequence], self.rng
        for token in text[len(sequence.tokens) : right]:
            sequence.append(token, drafted=True)
        if right == len(text):
            self.remove(sequence)
            return
        for token in text[right : right + rng.choice([1, 1, 1, 1, 9])]:  # Some are forced.
            sequence.append(token)
        length = len(sequence.tokens)
        sequence.logit_positions.append(length - 1)
        guess = text[length : length + rng.choice([0, 0, 3, 12])]
        guess = [token if rng.random() < 0.8 else (token + 1) % 600 for token in guess]
        sequence.draft = Draft(guess, [1.0] * len(guess))
