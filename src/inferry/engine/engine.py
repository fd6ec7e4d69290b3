"""The step loop: schedule, run, sample, report."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from functools import partial

import msgspec

from inferry.backends.base import Chunk, TextBackend
from inferry.core.cache_layout import MOST_STEP_TOKENS
from inferry.core.events import Update
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.reports import (
    CacheUse,
    Finished,
    Report,
    Scheduled,
    Step,
    StepReports,
    failure_of,
    is_background,
)
from inferry.engine.cache.disk import DiskTier
from inferry.engine.cache.manager import CacheManager
from inferry.engine.fairness import by_job
from inferry.engine.run import Run
from inferry.engine.scheduler import Batch, Scheduler, SchedulingError, StepBudget
from inferry.engine.sequence import Sequence
from inferry.engine.speculation.draft_model import DraftModel
from inferry.engine.speculation.policy import DraftPolicy
from inferry.engine.tiles import Tile, TileEncoder, TileError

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

log = logging.getLogger("inferry")


@dataclass
class _Job:
    """A job that has not ended. Each of its runs is made only when there is a place for it."""

    runs: Iterator[Run]
    unstarted: int
    active: int = 0
    drafted_tokens: int = 0  # That its steps checked.
    accepted_tokens: int = 0


class Engine:
    """Runs a decoder's jobs, each of which is any number of runs. One thread calls it.

    Whatever goes wrong with one sequence fails its own job, and no other.
    """

    def __init__(
        self,
        backend: TextBackend,
        cache_pages: int,
        publish: Callable[[StepReports], None],
        wake: Callable[[], None],
        disk: DiskTier | None = None,
    ) -> None:
        """`wake` is called, from any thread, when a step that did nothing should be tried again."""
        self._backend = backend
        self._publish = publish
        self._wake = wake
        self._disk = disk
        self._cache = CacheManager(backend.cache_layout, cache_pages, disk)
        draft_model = DraftModel(backend.drafter, backend.vocab_size) if backend.drafter else None
        self._drafts = DraftPolicy(backend.step_work, draft_model)
        self._scheduler = Scheduler(
            self._cache, self._drafts, splits_prompts=backend.splits_prompts
        )
        self._tiles = TileEncoder(backend.tower) if backend.tower else None
        self._jobs: dict[int, _Job] = {}  # By key, in the order of their turns at the tower.
        self._active: dict[Sequence, Run] = {}
        self._wants_trim = False
        self._reports: list[tuple[int, Report]] = []
        self._steps: list[Step] = []
        # The decoder's last step. It is not published while a grammar still judges a draft.
        self._open_step: Step | None = None
        self._flushed_at = 0.0
        self._published_use = CacheUse()
        self._accepted = 0  # Drafted tokens that no step has counted yet.
        self._disk_tokens = 0  # Likewise, those that were read from disk.
        # A guess, until a prefill is timed.
        self._tokens_per_second = 4e10 / backend.step_work.products

    def add(self, key: int, count: int, runs: Iterator[Run]) -> None:
        self._jobs[key] = _Job(runs, count)
        self._wants_trim = False

    def cancel(self, key: int) -> None:
        self._jobs.pop(key, None)
        for sequence in [each for each in self._active if each.job == key]:
            try:
                self._remove(sequence)
            except Exception:
                log.exception("unexpected error")  # The job has ended, so it cannot hear of it.
        if self._tiles:
            self._tiles.keep_only_for(placed.tile for each in self._active for placed in each.tiles)

    def report(self, key: int, report: Report) -> None:
        self._reports.append((key, report))

    def trim(self) -> None:
        """Gives the cache's memory back once the disk is done with it, unless work comes first."""
        self._wants_trim = not self._jobs
        self._trim_if_due()

    def step(self) -> bool:
        """Returns whether another step could do more."""
        if self._disk:
            self._disk_tokens += self._disk.collect()
        self._trim_if_due()
        self._resume_runs()
        self._start_runs(background=False)
        self._start_runs(background=True)
        try:
            batch = self._scheduler.schedule(self._step_budget())
        except SchedulingError as error:
            self._fail(error.sequence.job, error.__cause__ or error)
            return True
        for sequence in batch.started:
            if self._active[sequence].counts_prompt:
                self.report(sequence.job, Scheduled(sequence.reused or 0))
        self._flush(now=False)
        for source, target in batch.copies:
            self._backend.copy_page(source, target)
        if batch.chunks:
            self._run(batch)
        encoded = self._encode_tiles()
        if not batch.chunks or encoded:
            self._flush(now=True)
        return bool(batch.chunks) or encoded

    def _trim_if_due(self) -> None:
        if not self._wants_trim or (self._disk and self._disk.is_busy):
            return
        self._wants_trim = False
        self._cache.clear()
        self._drafts.trim()
        if self._tiles:
            self._tiles.forget()
        self._backend.trim()

    def _encode_tiles(self) -> bool:
        """The tower takes turns with the decoder. Returns whether it had anything to do."""
        if not self._tiles:
            return False
        running = self._scheduler.running
        foremost = by_job(each for each in running if each.background == running[0].background)
        owners: dict[Tile, int] = {}
        for key in self._jobs:
            for sequence in foremost.get(key, []):
                owners |= {placed.tile: key for placed in sequence.unencoded_tiles()}
        if not owners:
            return False
        try:
            self._steps.append(self._tiles.work(owners, self._step_seconds()))
        except TileError as error:
            self._fail(owners[error.tile], error.__cause__ or error)
            return True
        for tile, key in owners.items():
            if tile.pixels is None:  # Its job has had its turn.
                self._jobs[key] = self._jobs.pop(key)
        return True

    def _run(self, batch: Batch) -> None:
        self._close_step()
        computed = prefilled = drafted = 0
        for sequence, chunk in batch.chunks.items():
            computed += len(chunk.tokens)
            drafted += sequence.unverified
            self._jobs[sequence.job].drafted_tokens += sequence.unverified
            if chunk.start < sequence.prompt_length:
                prefilled += len(chunk.tokens)
        start = time.perf_counter()
        has_run = self._forward(batch.chunks)
        seconds = time.perf_counter() - start
        if has_run and prefilled >= FEWEST_STEP_TOKENS:
            self._tokens_per_second = computed / seconds
        counts = (len(batch.chunks), prefilled, computed - prefilled - drafted, batch.preemptions)
        self._open_step = Step(
            seconds, *counts, disk_tokens=self._disk_tokens, drafted_tokens=drafted
        )
        self._disk_tokens = 0
        is_due = time.monotonic() > self._flushed_at + REPORT_SECONDS
        self._flush(now=prefilled > 0 or is_due)

    def _close_step(self) -> None:
        """Counts the tokens that have been accepted since the open step began as its own."""
        if step := self._open_step:
            decoded = step.decode_tokens + self._accepted
            self._steps.append(
                msgspec.structs.replace(step, decode_tokens=decoded, accepted_tokens=self._accepted)
            )
            self._open_step = None
            self._accepted = 0

    def _step_seconds(self) -> float:
        running = self._scheduler.running
        decoding = any(each.computed >= each.prompt_length for each in running)
        return STEP_SECONDS_BESIDE_DECODES if decoding else STEP_SECONDS

    def _step_budget(self) -> StepBudget:
        affordable = int(self._tokens_per_second * self._step_seconds())
        # A step with many decodes is long anyway, so a prompt may have as many tokens as they do.
        foreground = sum(not each.background for each in self._scheduler.running)
        fewest = max(FEWEST_STEP_TOKENS, foreground)
        tokens = min(max(fewest, affordable), MOST_STEP_TOKENS)
        logit_rows = max(1, LOGITS_BYTES // (4 * self._backend.vocab_size))
        return StepBudget(tokens, logit_rows)

    def _start_runs(self, *, background: bool) -> None:
        """Starts runs for the jobs that have the fewest. Each priority has its own places.

        A job may start its equal share even beside a full batch, where the scheduler then gives
        it the places of those that have more.
        """
        jobs = {key: job for key, job in self._jobs.items() if is_background(key) == background}
        while unstarted := [key for key, job in jobs.items() if job.unstarted]:
            key = min(unstarted, key=lambda key: jobs[key].active)
            own = jobs[key].active
            total = sum(job.active for job in jobs.values())
            is_below_share = own < MOST_SEQUENCES // len(jobs) and total < 2 * MOST_SEQUENCES
            if not (total < MOST_SEQUENCES or is_below_share or own == 0):
                return
            self._start_run(key)
            if key not in self._jobs:
                del jobs[key]

    def _start_run(self, key: int) -> None:
        job = self._jobs[key]
        try:
            run = next(job.runs)
        except BaseException as error:  # Also a panic in a library, which is no `Exception`.
            self._fail(key, error)
            return
        job.unstarted -= 1
        job.active += 1
        sequence = run.sequence
        sequence.job = key
        sequence.background = is_background(key)
        sequence.keeps_cache = run.keeps_cache
        # A batch's many prompts would wear the disk, and push out those that come back.
        if run.keeps_cache and not sequence.background:
            sequence.disk_cache_seconds = run.disk_cache_seconds
        self._active[sequence] = run
        self._scheduler.add(sequence)
        self._drive(sequence, run.start)

    def _resume_runs(self) -> None:
        pending = {run.pending: run for run in self._active.values() if run.pending}
        if pending:
            ready = futures.wait(pending, MASK_SECONDS).done
            for future, run in pending.items():
                if future in ready:
                    self._drive(run.sequence, run.resume)

    def _forward(self, chunks: dict[Sequence, Chunk]) -> bool:
        """Returns false if the backend failed."""
        start = time.perf_counter()
        try:
            logits = self._backend.forward(list(chunks.values()))
        except Exception as error:
            culprit = self._blame(chunks, error)
            self._scheduler.undo(chunks)  # The others are run again.
            self._fail(culprit.job, error)
            return False
        tokens = sum(len(chunk.tokens) for chunk in chunks.values())
        self._drafts.step_cost.observe(tokens, time.perf_counter() - start)
        first_row = 0
        for sequence, chunk in chunks.items():
            rows = logits[first_row : first_row + len(chunk.logit_positions)]
            first_row += len(rows)
            if run := self._active.get(sequence):
                self._drive(sequence, partial(run.accept, chunk.logit_positions, rows))
        return True

    def _blame(self, chunks: dict[Sequence, Chunk], error: Exception) -> Sequence:
        """Of the sequences that fail alone, or else of all, the one that asked most of the step."""
        suspects = []
        if len(by_job(chunks)) > 1 and not isinstance(error, MemoryError):
            for sequence, chunk in chunks.items():
                try:
                    self._backend.forward([chunk])
                except Exception:
                    suspects.append(sequence)
        return max(suspects or chunks, key=lambda each: (len(chunks[each].tokens), each.computed))

    def _drive(self, sequence: Sequence, action: Callable[[], Iterator[Report]]) -> None:
        """Lets a run act, and ends it if it is done."""
        if sequence not in self._active:  # Another run of its job has just failed.
            return
        key = sequence.job
        run = self._active[sequence]
        unverified = sequence.unverified
        try:
            for report in action():
                self.report(key, report)
            accepted = unverified - sequence.unverified
            self._accepted += accepted
            self._jobs[key].accepted_tokens += accepted
            if run.done:
                self._finish(sequence)
            elif run.pending:
                run.pending.add_done_callback(lambda _: self._wake())
        except BaseException as error:  # Such as a panic in the tokenizer or in a grammar.
            self._fail(key, error)

    def _finish(self, sequence: Sequence) -> None:
        self._remove(sequence)
        job = self._jobs[sequence.job]
        job.active -= 1
        if not (job.active or job.unstarted):
            del self._jobs[sequence.job]
            finished = Finished(
                drafted_tokens=job.drafted_tokens, accepted_tokens=job.accepted_tokens
            )
            self.report(sequence.job, finished)

    def _fail(self, key: int, error: BaseException) -> None:
        self.cancel(key)
        self.report(key, Finished(failure=failure_of(error)))

    def _remove(self, sequence: Sequence) -> None:
        del self._active[sequence]
        self._scheduler.remove(sequence)

    def _flush(self, *, now: bool) -> None:
        """Sends the reports if asked to, or if any of them is more than a plain update."""
        if not now and all(isinstance(report, Update) for _, report in self._reports):
            return
        if not any(run.pending and each.unverified for each, run in self._active.items()):
            self._close_step()
        use = self._cache.use()
        if not (self._reports or self._steps) and use == self._published_use:
            return  # It would pass for a sign of life.
        self._publish(StepReports(self._reports, self._steps, use))
        self._reports = []
        self._steps = []
        self._published_use = use
        self._flushed_at = time.monotonic()
