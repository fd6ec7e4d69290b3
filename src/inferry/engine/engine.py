"""The step loop: schedule, run, sample, report."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from typing import NamedTuple

from inferry.backends.base import Chunk, TextBackend
from inferry.core.errors import InferryError
from inferry.core.events import Update
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.reports import (
    Finished,
    Report,
    Scheduled,
    Step,
    StepReports,
    failure_of,
    is_background,
)
from inferry.engine.blocks import BlockCache
from inferry.engine.run import Run
from inferry.engine.scheduler import Batch, Scheduler, Sequence, StepBudget
from inferry.engine.tiles import TileEncoder

LOGITS_BYTES = 2**24  # For the prefills of one step.
STEP_TOKENS = (16, 512)
# A step holds up the streams that decode beside it, and any cancellation.
STEP_SECONDS_BESIDE_DECODES = 0.25
STEP_SECONDS = 1.0
# A mask that takes longer than this keeps its own sequence waiting, and no other.
MASK_SECONDS = 0.002
# Each bulletin wakes the supervisor, the server and its clients, which take a core from the step.
# So plain tokens go out no more often than a screen is worth redrawing.
BULLETIN_SECONDS = 0.04


class _Entry(NamedTuple):
    key: int
    run: Run


class Engine:
    """Runs jobs, each of which is any number of runs. One thread calls it."""

    def __init__(
        self,
        backend: TextBackend,
        blocks: int,
        publish: Callable[[StepReports], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, from any thread, when a step that did nothing should be tried again."""
        self._backend, self._publish, self._wake = backend, publish, wake
        self._scheduler = Scheduler(BlockCache(blocks, backend.block_size), backend.abilities)
        self._tiles = TileEncoder(backend.tower) if backend.tower else None
        self._unfinished: dict[int, int] = {}  # How many runs each job has left.
        # Interactive jobs, and background ones. Each kind has its own places in the batch.
        self._unstarted: dict[bool, deque[tuple[int, Iterator[Run]]]] = {
            False: deque(),
            True: deque(),
        }
        self._entries: dict[Sequence, _Entry] = {}
        self._reports: list[tuple[int, Report]] = []
        self._steps: list[Step] = []
        self._flushed_at = 0.0
        self._accepted = 0  # Drafted tokens that no step has counted yet.
        self._tokens_per_second = 4e10 / backend.parameters  # A guess, until a prefill is timed.

    def add(self, key: int, count: int, runs: Iterator[Run]) -> None:
        """A run is made only when its turn comes, and jobs take turns."""
        self._unfinished[key] = count
        self._unstarted[is_background(key)].append((key, runs))

    def cancel(self, key: int) -> None:
        if self._unfinished.pop(key, None) is None:
            return
        unstarted = self._unstarted[is_background(key)]
        for entry in [entry for entry in unstarted if entry[0] == key]:
            unstarted.remove(entry)
        for sequence in [sequence for sequence, entry in self._entries.items() if entry.key == key]:
            self._remove(sequence)

    def report(self, key: int, report: Report) -> None:
        self._reports.append((key, report))

    def trim(self) -> None:
        """Gives the cache's memory back, unless work has come meanwhile."""
        if not self._unfinished:
            self._scheduler.cache.forget()
            if self._tiles:
                self._tiles.forget()
            self._backend.trim()

    def step(self) -> bool:
        """Returns whether another step could do more."""
        self._resume_runs()
        self._start_runs()
        batch = self._scheduler.schedule(self._room())
        for sequence in batch.started:
            key, run = self._entries[sequence]
            if run.counts_prompt:
                self.report(key, Scheduled(sequence.reused or 0))
        self._flush(now=False)
        for source, target in batch.copies:
            self._backend.copy_block(source, target)
        if batch.chunks:
            self._run(batch)
        encoded = self._encode_tiles()
        if not batch.chunks or encoded:
            self._flush(now=True)
        return bool(batch.chunks) or encoded

    def _encode_tiles(self) -> bool:
        """The tower takes turns with the decoder. Returns whether it had anything to do."""
        running = self._scheduler.running
        foremost = (each for each in running if each.background == running[0].background)
        waiting = {each: needed for each in foremost if (needed := each.unencoded())}
        if not (waiting and self._tiles):
            return False
        tiles = (placed.tile for needed in waiting.values() for placed in needed)
        try:
            self._steps.append(self._tiles.work(tiles, self._step_seconds()))
        except MemoryError as error:
            self._tiles.forget()
            self._fail(self._entries[next(iter(waiting))].key, error)
        return True

    def _run(self, batch: Batch) -> None:
        prefills = sum(
            len(chunk.tokens)
            for each, chunk in batch.chunks.items()
            if chunk.start < each.prompt_length
        )
        computed = sum(len(chunk.tokens) for chunk in batch.chunks.values())
        drafted = sum(sequence.verifying for sequence in batch.chunks)
        start = time.perf_counter()
        self._forward(batch.chunks)
        seconds = time.perf_counter() - start
        if prefills >= STEP_TOKENS[0]:
            self._tokens_per_second = computed / seconds
        decodes, self._accepted = computed - prefills - drafted + self._accepted, 0
        self._steps.append(Step(seconds, len(batch.chunks), prefills, decodes, batch.preemptions))
        self._flush(now=prefills > 0 or time.monotonic() > self._flushed_at + BULLETIN_SECONDS)

    def _step_seconds(self) -> float:
        running = self._scheduler.running
        decoding = any(each.cached >= each.prompt_length for each in running)
        return STEP_SECONDS_BESIDE_DECODES if decoding else STEP_SECONDS

    def _room(self) -> StepBudget:
        affordable = int(self._tokens_per_second * self._step_seconds())
        tokens = min(max(STEP_TOKENS[0], affordable), STEP_TOKENS[1])
        return StepBudget(tokens, max(1, LOGITS_BYTES // (4 * self._backend.vocab_size)))

    def _start_runs(self) -> None:
        for background, unstarted in self._unstarted.items():
            while unstarted and self._count(background) < MOST_SEQUENCES:
                key, runs = unstarted.popleft()
                if run := next(runs, None):
                    unstarted.append((key, runs))
                    run.sequence.background = background
                    self._entries[run.sequence] = _Entry(key, run)
                    self._scheduler.add(run.sequence)
                    self._drive(run.sequence, run.start)

    def _count(self, background: bool) -> int:
        return sum(sequence.background == background for sequence in self._entries)

    def _resume_runs(self) -> None:
        pending = {run.pending: run for _, run in self._entries.values() if run.pending}
        if pending:
            ready = futures.wait(pending, MASK_SECONDS).done
            for future, run in pending.items():
                if future in ready:
                    self._drive(run.sequence, run.resume)

    def _forward(self, chunks: dict[Sequence, Chunk]) -> None:
        try:
            logits = self._backend.forward(list(chunks.values()))
        except (MemoryError, InferryError) as error:
            # The job that asked most of the step takes the blame, and the others are run again.
            heaviest = max(chunks, key=lambda each: (len(chunks[each].tokens), each.cached))
            self._scheduler.undo(chunks)
            self._fail(self._entries[heaviest].key, error)
            return
        row = 0
        for sequence, chunk in chunks.items():
            rows, row = logits[row : row + len(chunk.outputs)], row + len(chunk.outputs)
            if entry := self._entries.get(sequence):
                self._drive(sequence, partial(entry.run.accept, chunk.outputs, rows))

    def _drive(self, sequence: Sequence, action: Callable[[], Iterator[Report]]) -> None:
        """Lets a run act. Whatever goes wrong in it fails its own job alone."""
        if sequence not in self._entries:  # Another run of its job has just failed.
            return
        (key, run), unverified = self._entries[sequence], sequence.verifying
        try:
            self._reports += ((key, report) for report in action())
        except Exception as error:
            self._fail(key, error)
            return
        self._accepted += unverified - sequence.verifying
        if run.done:
            self._remove(sequence)
            self._unfinished[key] -= 1
            if not self._unfinished[key]:
                del self._unfinished[key]
                self.report(key, Finished())
        elif run.pending:
            run.pending.add_done_callback(lambda _: self._wake())

    def _fail(self, key: int, error: Exception) -> None:
        self.cancel(key)
        self.report(key, Finished(failure=failure_of(error)))

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence, self._entries.pop(sequence).run.keeps_cache)

    def _flush(self, *, now: bool) -> None:
        """Whatever is not a plain update always goes now."""
        if now or not all(isinstance(report, Update) for _, report in self._reports):
            self._publish(StepReports(self._reports, self._steps, self._scheduler.cache.use()))
            self._reports, self._steps, self._flushed_at = [], [], time.monotonic()
