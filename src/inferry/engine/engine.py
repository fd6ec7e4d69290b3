"""The step loop: schedule, run, sample, report."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from typing import NamedTuple

from inferry.backends.base import Chunk, TextBackend
from inferry.core.cache_layout import MOST_STEP_TOKENS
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
from inferry.engine.cache.manager import CacheManager
from inferry.engine.run import Run
from inferry.engine.scheduler import Batch, Scheduler, StepBudget
from inferry.engine.sequence import Sequence
from inferry.engine.tiles import Tile, TileEncoder

LOGITS_BYTES = 2**24  # For the prefills of one step.
FEWEST_STEP_TOKENS = 16
# A step holds up the streams that decode beside it, and any cancellation.
STEP_SECONDS_BESIDE_DECODES = 0.25
STEP_SECONDS = 1.0
# A mask that takes longer than this keeps its own sequence waiting, and no other.
MASK_SECONDS = 0.002
# Each message wakes the supervisor, the server and its clients, which take a core from the step.
# So plain tokens go out no more often than a screen is worth redrawing.
REPORT_SECONDS = 0.04


class _ActiveRun(NamedTuple):
    key: int  # Its job's.
    run: Run


class _UnstartedRuns(NamedTuple):
    key: int
    runs: Iterator[Run]


class Engine:
    """Runs a decoder's jobs, each of which is any number of runs. One thread calls it."""

    def __init__(
        self,
        backend: TextBackend,
        cache_pages: int,
        publish: Callable[[StepReports], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, from any thread, when a step that did nothing should be tried again."""
        self._backend = backend
        self._publish = publish
        self._wake = wake
        self._cache = CacheManager(backend.cache_layout, cache_pages)
        self._scheduler = Scheduler(self._cache, splits_prompts=backend.splits_prompts)
        self._tiles = TileEncoder(backend.tower) if backend.tower else None
        self._runs_left: dict[int, int] = {}  # By the job's key.
        # By whether they are in the background. Each kind has its own places in the batch.
        self._unstarted: dict[bool, deque[_UnstartedRuns]] = {False: deque(), True: deque()}
        self._active: dict[Sequence, _ActiveRun] = {}
        self._reports: list[tuple[int, Report]] = []
        self._steps: list[Step] = []
        self._flushed_at = 0.0
        self._accepted = 0  # Drafted tokens that no step has counted yet.
        self._tokens_per_second = 4e10 / backend.parameters  # A guess, until a prefill is timed.

    def add(self, key: int, count: int, runs: Iterator[Run]) -> None:
        """A run is made only when its turn comes, and jobs take turns."""
        self._runs_left[key] = count
        self._unstarted[is_background(key)].append(_UnstartedRuns(key, runs))

    def cancel(self, key: int) -> None:
        if self._runs_left.pop(key, None) is None:
            return
        unstarted = self._unstarted[is_background(key)]
        for job in list(unstarted):
            if job.key == key:
                unstarted.remove(job)
        for sequence, active in list(self._active.items()):
            if active.key == key:
                self._remove(sequence)

    def report(self, key: int, report: Report) -> None:
        self._reports.append((key, report))

    def trim(self) -> None:
        """Gives the cache's memory back, unless work has come meanwhile."""
        if not self._runs_left:
            self._cache.clear()
            if self._tiles:
                self._tiles.forget()
            self._backend.trim()

    def step(self) -> bool:
        """Returns whether another step could do more."""
        self._resume_runs()
        self._start_runs()
        batch = self._scheduler.schedule(self._step_budget())
        for sequence in batch.started:
            key, run = self._active[sequence]
            if run.counts_prompt:
                self.report(key, Scheduled(sequence.reused or 0))
        self._flush(now=False)
        for source, target in batch.copies:
            self._backend.copy_page(source, target)
        if batch.chunks:
            self._run(batch)
        encoded = self._encode_tiles()
        if not batch.chunks or encoded:
            self._flush(now=True)
        return bool(batch.chunks) or encoded

    def _encode_tiles(self) -> bool:
        """The tower takes turns with the decoder. Returns whether it had anything to do."""
        if not self._tiles:
            return False
        running = self._scheduler.running
        waiting: list[Sequence] = []
        tiles: list[Tile] = []
        for sequence in running:
            is_foremost = sequence.background == running[0].background
            if is_foremost and (unencoded := sequence.unencoded_tiles()):
                waiting.append(sequence)
                tiles += [placed.tile for placed in unencoded]
        if not waiting:
            return False
        try:
            self._steps.append(self._tiles.work(tiles, self._step_seconds()))
        except MemoryError as error:
            self._tiles.forget()
            self._fail(self._active[waiting[0]].key, error)
        return True

    def _run(self, batch: Batch) -> None:
        computed = prefilled = drafted = 0
        for sequence, chunk in batch.chunks.items():
            computed += len(chunk.tokens)
            drafted += sequence.unverified
            if chunk.start < sequence.prompt_length:
                prefilled += len(chunk.tokens)
        start = time.perf_counter()
        self._forward(batch.chunks)
        seconds = time.perf_counter() - start
        if prefilled >= FEWEST_STEP_TOKENS:
            self._tokens_per_second = computed / seconds
        decoded = computed - prefilled - drafted + self._accepted
        self._accepted = 0
        self._steps.append(Step(seconds, len(batch.chunks), prefilled, decoded, batch.preemptions))
        is_due = time.monotonic() > self._flushed_at + REPORT_SECONDS
        self._flush(now=prefilled > 0 or is_due)

    def _step_seconds(self) -> float:
        running = self._scheduler.running
        decoding = any(each.computed >= each.prompt_length for each in running)
        return STEP_SECONDS_BESIDE_DECODES if decoding else STEP_SECONDS

    def _step_budget(self) -> StepBudget:
        affordable = int(self._tokens_per_second * self._step_seconds())
        tokens = min(max(FEWEST_STEP_TOKENS, affordable), MOST_STEP_TOKENS)
        logit_rows = max(1, LOGITS_BYTES // (4 * self._backend.vocab_size))
        return StepBudget(tokens, logit_rows, unshared_reading=self._backend.unshared_reading)

    def _start_runs(self) -> None:
        for background, unstarted in self._unstarted.items():
            while unstarted and self._count(background) < MOST_SEQUENCES:
                job = unstarted.popleft()
                if run := next(job.runs, None):
                    unstarted.append(job)
                    run.sequence.background = background
                    run.sequence.keeps_cache = run.keeps_cache
                    self._active[run.sequence] = _ActiveRun(job.key, run)
                    self._scheduler.add(run.sequence)
                    self._drive(run.sequence, run.start)

    def _count(self, background: bool) -> int:
        return sum(sequence.background == background for sequence in self._active)

    def _resume_runs(self) -> None:
        pending = {run.pending: run for _, run in self._active.values() if run.pending}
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
            heaviest = max(chunks, key=lambda each: (len(chunks[each].tokens), each.computed))
            self._scheduler.undo(chunks)
            self._fail(self._active[heaviest].key, error)
            return
        first_row = 0
        for sequence, chunk in chunks.items():
            rows = logits[first_row : first_row + len(chunk.logit_positions)]
            first_row += len(rows)
            if active := self._active.get(sequence):
                self._drive(sequence, partial(active.run.accept, chunk.logit_positions, rows))

    def _drive(self, sequence: Sequence, action: Callable[[], Iterator[Report]]) -> None:
        """Lets a run act. Whatever goes wrong in it fails its own job alone."""
        if sequence not in self._active:  # Another run of its job has just failed.
            return
        key, run = self._active[sequence]
        unverified = sequence.unverified
        try:
            for report in action():
                self.report(key, report)
        except Exception as error:
            self._fail(key, error)
            return
        self._accepted += unverified - sequence.unverified
        if run.done:
            self._remove(sequence)
            self._runs_left[key] -= 1
            if not self._runs_left[key]:
                del self._runs_left[key]
                self.report(key, Finished())
        elif run.pending:
            run.pending.add_done_callback(lambda _: self._wake())

    def _fail(self, key: int, error: Exception) -> None:
        self.cancel(key)
        self.report(key, Finished(failure=failure_of(error)))

    def _remove(self, sequence: Sequence) -> None:
        del self._active[sequence]
        self._scheduler.remove(sequence)

    def _flush(self, *, now: bool) -> None:
        """Sends the reports if asked to, or if any of them is more than a plain update."""
        if now or not all(isinstance(report, Update) for _, report in self._reports):
            self._publish(StepReports(self._reports, self._steps, self._cache.use()))
            self._reports = []
            self._steps = []
            self._flushed_at = time.monotonic()
