"""A backend whose pages only say which prefix they stand for, and an engine on top of it."""

import random
import threading
from array import array
from collections import defaultdict

import numpy as np
import pytest

from inferry.backends.base import StepWork
from inferry.backends.prompt_store import PromptStore
from inferry.core.cache_layout import CacheGroup, CacheLayout
from inferry.core.reports import Finished, Scheduled
from inferry.engine.cache.disk import DiskTier
from inferry.engine.engine import Engine
from inferry.engine.run import EncodedPrompt, Run
from inferry.engine.scheduler import StepBudget

FULL = CacheGroup("full")
WINDOW = CacheGroup("window", pages_per_block=3, window=70)
RECURRENT = CacheGroup("recurrent", pages_per_block=2)
LAYOUTS = {
    "full": [FULL],
    "window": [WINDOW],
    "recurrent": [RECURRENT],
    "window and full": [WINDOW, FULL],
    "recurrent and full": [RECURRENT, FULL],
    "all kinds": [FULL, RECURRENT, WINDOW, CacheGroup("window", window=9)],
}
every_layout = pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)


def words(count, seed):
    return random.Random(seed).choices(range(600), k=count)


def prefix_hashes(tokens, before=0):
    for token in tokens:
        before = hash((before, token))
        yield before


class LabelBackend:
    """A page holds a label for each token, or for a state, and every read checks its label.

    A row of "logits" is the hash of the whole prefix, as far as the cache knows it.
    """

    vocab_size = 600
    splits_prompts = True
    step_work = StepWork(600, 600)
    drafter = None

    def __init__(self, groups, block_size=32):
        self.cache_layout = CacheLayout(block_size, 1, groups)
        # Two numbers for each token, and last the page's owner.
        self._blank = bytes(8 * (2 * block_size + 1))
        self.pages = defaultdict(lambda: memoryview(bytearray(self._blank)).cast("q"))

    def copy_page(self, source, target):
        self.pages[target][:] = self.pages[source]

    def of_block(self, group, pages):
        return [self.pages[page].cast("B") for page in pages]

    def trim(self):
        for page in self.pages.values():
            page.cast("B")[:] = self._blank

    def forward(self, chunks):
        by_group = []
        for number, group in enumerate(self.cache_layout.groups):
            run = self._recur if group.kind == "recurrent" else self._attend
            by_group.append(run(number, group, chunks))
        assert all(rows == by_group[0] for rows in by_group)
        return by_group[0]

    def _block(self, number, group, chunk, block):
        count = group.pages_per_block
        pages = chunk.page_tables[number][block * count : (block + 1) * count]
        assert len(pages) == count
        assert min(pages) >= 0
        return [(self.pages[page], 1000 * (number + 1) + at) for at, page in enumerate(pages)]

    def _write(self, number, group, chunk, block, slot, numbers):
        for page, owner in self._block(number, group, chunk, block):
            if page[-1] != owner:
                page.cast("B")[:] = self._blank
            page[-1] = owner
            page[slot : slot + len(numbers)] = array("q", numbers)

    def _read(self, number, group, chunk, block, first, end):
        pages = self._block(number, group, chunk, block)
        assert all(page[-1] == owner for page, owner in pages)
        (numbers,) = {page[first:end].tobytes() for page, _ in pages}
        return array("q", numbers)

    def _attend(self, number, group, chunks):
        """Each token has the label of the prefix before it, and then its own."""
        size = self.cache_layout.block_size

        def read(chunk, start, end):
            numbers = array("q")
            for block in range(start // size, -(-end // size)):
                first, last = max(0, start - block * size), min(size, end - block * size)
                numbers += self._read(number, group, chunk, block, 2 * first, 2 * last)
            return numbers

        for chunk in chunks:
            before = read(chunk, chunk.start - 1, chunk.start)[1] if chunk.start else 0
            by_block = {}
            for position, label in enumerate(prefix_hashes(chunk.tokens, before), chunk.start):
                by_block.setdefault(position // size, []).extend((before, label))
                before = label
            for block, numbers in by_block.items():
                slot = 2 * max(0, chunk.start - block * size)
                self._write(number, group, chunk, block, slot, numbers)
        rows = []
        for chunk in chunks:
            first = max(0, chunk.start + 1 - group.window) if group.window else 0
            seen = read(chunk, first, chunk.start + len(chunk.tokens))
            labels = seen[1::2]
            assert seen[2::2] == labels[:-1]
            assert 0 not in labels
            rows += [labels[position - first] for position in chunk.logit_positions]
        return rows

    def _recur(self, number, group, chunks):
        rows = []
        for chunk in chunks:
            before = self._read(number, group, chunk, 0, 0, 1)[0] if chunk.start else 0
            states = list(prefix_hashes(chunk.tokens, before))
            for block, end in enumerate(chunk.state_ends, 1):
                self._write(number, group, chunk, block, 0, [states[end - 1 - chunk.start]])
            rows += [states[position - chunk.start] for position in chunk.logit_positions]
        return rows


class TextRun(Run):
    """It "samples" a text that is known beforehand, and checks each row of logits."""

    disk_cache_seconds = None

    def __init__(self, prompt, reply=(), tiles=(), **fields):
        encoded = EncodedPrompt(np.array(prompt), None, list(tiles))
        super().__init__(encoded, [len(prompt) - 1])
        vars(self).update(fields)
        self.text = [*prompt, *reply]
        self.rows = 0
        self._labels = list(prefix_hashes(self.text))

    def accept(self, positions, logits):
        if positions:
            assert logits == [self._labels[position] for position in positions]
            self.rows += 1
            length = len(self.sequence.tokens)
            self.done = length == len(self.text)
            if not self.done:
                self.sequence.append(self.text[length])
                self.sequence.logit_positions.append(length)
        yield from ()


class LabelEngine:
    """An engine with steps of a fixed size. With a `quota`, it has a cache on disk too."""

    def __init__(self, groups, pages, step_tokens=128, quota=None, seconds=3600, tower=None):
        self.backend = backend = LabelBackend(groups)
        backend.tower = tower
        self.pages = pages
        self.woken = threading.Event()
        self.disk = None
        if quota:
            self.store = PromptStore("labels", "labels", quota)
            self.disk = DiskTier(self.store, backend, seconds, self.woken.set)
        self.engine = Engine(backend, pages, self._hear, self.woken.set, self.disk)
        self.engine._step_budget = lambda: StepBudget(step_tokens, 512)
        self.scheduler = self.engine._scheduler
        self.unfinished = set()
        self.failures = {}
        self.cached = {}
        self.steps = []

    def add(self, key, *runs):
        self.unfinished.add(key)
        self.engine.add(key, len(runs), iter(runs))
        return runs[0]

    def cancel(self, key):
        self.unfinished.discard(key)
        self.engine.cancel(key)

    def step_until(self, condition, most=20_000):
        """Returns the number of steps that it took."""
        for count in range(most):
            if condition():
                return count
            self.woken.clear()
            if not self.engine.step() and not condition():
                assert self.woken.wait(30), "the engine has stopped"
        raise AssertionError(f"it did not happen in {most} steps")

    def finish(self):
        """Runs every job to its end, and checks that nothing is left held."""
        self.step_until(lambda: not self.unfinished and not (self.disk and self.disk.is_busy))
        use = self.scheduler.cache.use()
        assert (use.used, use.cached + use.free) == (0, self.pages)

    def run(self, prompt, reply=(), **fields):
        """Runs one job alone, and gives the number of its tokens that were cached."""
        self.add(0, TextRun(prompt, reply, **fields))
        self.finish()
        assert not self.failures
        return self.cached.pop(0)

    def _hear(self, step_reports):
        self.steps += step_reports.steps
        for key, report in step_reports.reports:
            if isinstance(report, Scheduled):
                self.cached[key] = report.cached_tokens
            if isinstance(report, Finished):
                self.unfinished.remove(key)
                if report.failure:
                    self.failures[key] = report.failure.message
