"""The step loop of pipelines: take a batch, run it, and finish the inputs that it completes."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from inferry.backends.encoder import TOKENS, EncoderBackend, Item, LongTextBackend
from inferry.core.reports import (
    Borrowed,
    CacheUse,
    Finished,
    Report,
    Scheduled,
    StepReports,
    failure_of,
)
from inferry.core.results import PipelineResult
from inferry.pipelines.batching import Batcher, PendingItem
from inferry.pipelines.task import PreparedInput

VALUES_PER_TOKEN = 768  # A patch of 16×16 pixels costs about as much as a token.


@dataclass
class PipelineJob:
    """One request as the engine keeps it. Inputs and their items are known by their indices."""

    outputs: tuple[str, ...]  # The names of the model's outputs that it needs.
    unfinished: dict[int, PreparedInput]
    result: PipelineResult
    # For each unfinished input, the model's outputs for those of its items that have run.
    gathered: dict[int, dict[int, Item]] = field(default_factory=dict)


@dataclass
class LongRun:
    """A long text on its way through the model."""

    pending: PendingItem
    steps: Generator[None, None, Item]
    borrowed_bytes: int
    seconds: float = 0.0


def size_of(item: Item) -> int:
    """What an item costs in a batch: its tokens, or about as many as would cost the same."""
    if TOKENS in item:
        return len(item[TOKENS])
    return 1 + sum(values.size for values in item.values()) // VALUES_PER_TOKEN


def _pending_items(job: PipelineJob, key: int) -> list[PendingItem]:
    pending = []
    for input_index, prepared in job.unfinished.items():
        for item_index, item in enumerate(prepared.items):
            # Texts of any lengths can share a batch. Other items must have the same shapes.
            shapes = () if TOKENS in item else tuple(each.shape for each in item.values())
            group = (job.outputs, shapes)
            pending.append(PendingItem(group, size_of(item), key, input_index, item_index))
    return pending


def _by_job(batch: list[PendingItem]) -> dict[int, list[PendingItem]]:
    shares: dict[int, list[PendingItem]] = {}
    for pending in batch:
        shares.setdefault(pending.key, []).append(pending)
    return shares


class Engine:
    """Runs the items of all jobs through one encoder, in shared batches. One thread calls it.

    Long texts go one at a time, a step between two batches. So they hold up no short text, they can
    be cancelled, and only one of them needs memory.
    """

    def __init__(self, backend: EncoderBackend, publish: Callable[[StepReports], None]) -> None:
        self._backend = backend
        self._publish = publish
        self._batcher = Batcher(backend.batch_size, backend.pads)
        self._long_backend = backend if isinstance(backend, LongTextBackend) else None
        self._long_texts = Batcher(batch_size=0, pads=False)  # It gives one item at a time.
        self._long_run: LongRun | None = None
        self._jobs: dict[int, PipelineJob] = {}
        self._reports: list[tuple[int, Report]] = []

    def add(self, job: PipelineJob, key: int) -> None:
        self._jobs[key] = job
        try:
            items = _pending_items(job, key)
            self._batcher.add(key, [each for each in items if not self._is_long(each)])
            self._long_texts.add(key, [each for each in items if self._is_long(each)])
            for input_index, prepared in list(job.unfinished.items()):
                if not prepared.items:  # Such as a ranking of no documents.
                    self._finish_input(job, input_index)
        except Exception as error:
            self._fail(key, error)
        else:
            self._end_if_done(key)

    def cancel(self, key: int) -> None:
        self._jobs.pop(key, None)
        self._batcher.remove(key)
        self._long_texts.remove(key)
        if self._long_run and self._long_run.pending.key == key:
            self._long_run.steps.close()
            self._long_run = None

    def report(self, key: int, report: Report) -> None:
        self._reports.append((key, report))

    def trim(self) -> None:
        if not self._jobs:
            self._backend.trim()

    def step(self) -> bool:
        """Returns whether another step could do more."""
        if batch := self._batcher.take():
            self._announce(batch)
            self._run(batch)
        has_worked = self._step_long_text() or bool(batch)
        self._flush(always=has_worked)
        return has_worked

    def _is_long(self, pending: PendingItem) -> bool:
        return bool(self._long_backend and self._long_backend.borrowed_bytes(pending.size))

    def _item_of(self, pending: PendingItem) -> Item:
        return self._jobs[pending.key].unfinished[pending.input_index].items[pending.item_index]

    def _announce(self, batch: list[PendingItem]) -> None:
        """Should the batch kill this process, its jobs must count as begun."""
        for key in {each.key for each in batch}:
            if self._jobs[key].result.batches == 0:
                self.report(key, Scheduled(0))
        self._flush()

    def _step_long_text(self) -> bool:
        """Returns whether there was one. If the budget cannot lend its memory, it is cancelled."""
        if self._long_run:
            self._continue(self._long_run)
            return True
        batch = self._long_texts.take()
        if not (batch and self._long_backend):
            return False
        (pending,) = batch
        size = self._long_backend.borrowed_bytes(pending.size)
        self.report(pending.key, Borrowed(size, f"a text of {pending.size} tokens"))
        self._announce(batch)
        outputs = self._jobs[pending.key].outputs
        steps = self._long_backend.run_in_steps(self._item_of(pending), outputs)
        self._long_run = LongRun(pending, steps, size)
        return True

    def _continue(self, run: LongRun) -> None:
        start = time.perf_counter()
        output = None
        try:
            next(run.steps)
        except StopIteration as end:
            output = end.value
        except Exception as error:
            self._fail(run.pending.key, error)
        run.seconds += time.perf_counter() - start
        if output is not None:
            self._long_run = None
            self.report(run.pending.key, Borrowed(-run.borrowed_bytes, ""))
            self._gather([(run.pending, output)], run.seconds)

    def _run(self, batch: list[PendingItem]) -> None:
        """Runs one batch. Whatever goes wrong fails only the job that caused it."""
        by_job = _by_job(batch)
        items = [self._item_of(pending) for pending in batch]
        start = time.perf_counter()
        try:
            outputs = self._backend.run(items, self._jobs[batch[0].key].outputs)
            results = list(zip(batch, outputs, strict=True))
        except Exception as error:
            if len(by_job) == 1:
                self._fail(batch[0].key, error)
            else:  # Each job's share runs alone, to find the one at fault.
                for share in by_job.values():
                    self._run(share)
            return
        self._gather(results, time.perf_counter() - start)

    def _gather(self, results: list[tuple[PendingItem, Item]], seconds: float) -> None:
        """Gives a batch's outputs to their jobs, and finishes the inputs that are complete."""
        batch = [pending for pending, _ in results]
        seconds_per_token = seconds / max(1, sum(each.size for each in batch))
        for pending, output in results:
            job = self._jobs[pending.key]
            job.result.model_seconds += seconds_per_token * pending.size
            job.gathered.setdefault(pending.input_index, {})[pending.item_index] = output
        for key, share in _by_job(batch).items():
            job = self._jobs[key]
            job.result.batches += 1
            job.result.batched += len(batch)
            try:
                for input_index in {pending.input_index for pending in share}:
                    if len(job.gathered[input_index]) == len(job.unfinished[input_index].items):
                        self._finish_input(job, input_index)
            except Exception as error:
                self._fail(key, error)
            else:
                self._end_if_done(key)

    def _finish_input(self, job: PipelineJob, input_index: int) -> None:
        """Makes an input's output, once all of its items have run."""
        gathered = job.gathered.pop(input_index, {})
        prepared = job.unfinished.pop(input_index)
        output = prepared.finish([gathered[index] for index in range(len(gathered))])
        job.result.outputs[input_index] = output.value
        job.result.filtered += output.filtered

    def _end_if_done(self, key: int) -> None:
        if not self._jobs[key].unfinished:
            self.report(key, Finished(answer=self._jobs.pop(key).result))

    def _fail(self, key: int, error: Exception) -> None:
        self.cancel(key)
        self.report(key, Finished(failure=failure_of(error)))

    def _flush(self, *, always: bool = False) -> None:
        """Publishes the reports so far. Even an empty list shows that the worker is alive."""
        if self._reports or always:
            self._publish(StepReports(self._reports, [], CacheUse()))
            self._reports = []
