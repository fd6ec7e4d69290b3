"""The step loop of pipelines: take a batch, run it, and finish the inputs that it completes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from inferry.backends.encoder import TOKENS, EncoderBackend, Item
from inferry.core.reports import CacheUse, Finished, Report, Scheduled, StepReports, failure_of
from inferry.core.results import PipelineResult
from inferry.pipelines.batching import Batcher, Pending
from inferry.pipelines.task import Query

VALUES_PER_TOKEN = 768  # A patch of 16×16 pixels costs about as much as a token.


@dataclass
class Job:
    outputs: tuple[str, ...]  # Those of the model that it needs.
    queries: dict[int, Query]  # The unfinished ones, by their input's place.
    result: PipelineResult
    gathered: dict[int, dict[int, Item]] = field(default_factory=dict)


def size_of(item: Item) -> int:
    if TOKENS in item:
        return len(item[TOKENS])
    return 1 + sum(values.size for values in item.values()) // VALUES_PER_TOKEN


class Engine:
    """One thread calls it."""

    def __init__(self, backend: EncoderBackend, publish: Callable[[StepReports], None]) -> None:
        self._backend, self._publish = backend, publish
        self._batcher = Batcher(backend.batch_size, backend.pads)
        self._jobs: dict[int, Job] = {}
        self._reports: list[tuple[int, Report]] = []

    def add(self, job: Job, key: int) -> None:
        self._jobs[key] = job
        pending = []
        for place, query in job.queries.items():
            for index, item in enumerate(query.items):
                shapes = () if TOKENS in item else tuple(each.shape for each in item.values())
                pending.append(Pending((job.outputs, shapes), size_of(item), key, place, index))
        self._batcher.add(key, pending)
        for place in [place for place, query in job.queries.items() if not query.items]:
            self._finish(job, place)
        self._settle(key)

    def cancel(self, key: int) -> None:
        self._jobs.pop(key, None)
        self._batcher.remove(key)

    def report(self, key: int, report: Report) -> None:
        self._reports.append((key, report))

    def trim(self) -> None:
        if not self._jobs:
            self._backend.trim()

    def step(self) -> bool:
        """Returns whether another step could do more."""
        if batch := self._batcher.take():
            for key in {each.key for each in batch if not self._jobs[each.key].result.batches}:
                self.report(key, Scheduled(0))
            self._flush()  # Should the batch kill this process, its jobs must count as begun.
            self._run(batch)
        self._flush(always=bool(batch))
        return bool(batch)

    def _run(self, batch: list[Pending]) -> None:
        """Whatever goes wrong fails only the job that caused it."""
        keys = dict.fromkeys(each.key for each in batch)
        jobs = {key: self._jobs[key] for key in keys}
        items = [jobs[each.key].queries[each.query].items[each.item] for each in batch]
        start = time.perf_counter()
        try:
            outputs = self._backend.run(items, jobs[batch[0].key].outputs)
        except Exception as error:
            for key in keys:
                if len(keys) == 1:
                    self._fail(key, error)
                else:
                    self._run([each for each in batch if each.key == key])
            return
        rate = (time.perf_counter() - start) / sum(each.size for each in batch)
        for each, output in zip(batch, outputs, strict=True):
            job = jobs[each.key]
            job.result.model_seconds += rate * each.size
            job.gathered.setdefault(each.query, {})[each.item] = output
        for key, job in jobs.items():
            job.result.batches += 1
            job.result.batched += len(batch)
            try:
                for place in {each.query for each in batch if each.key == key}:
                    if len(job.gathered[place]) == len(job.queries[place].items):
                        self._finish(job, place)
            except Exception as error:
                self._fail(key, error)
            else:
                self._settle(key)

    def _finish(self, job: Job, place: int) -> None:
        gathered = job.gathered.pop(place, {})
        output = job.queries.pop(place).finish([gathered[index] for index in range(len(gathered))])
        job.result.outputs[place] = output.value
        job.result.filtered += output.filtered

    def _settle(self, key: int) -> None:
        if not self._jobs[key].queries:
            self.report(key, Finished(answer=self._jobs.pop(key).result))

    def _fail(self, key: int, error: Exception) -> None:
        self.cancel(key)
        self.report(key, Finished(failure=failure_of(error)))

    def _flush(self, *, always: bool = False) -> None:
        """Even an empty bulletin shows that the worker has not stalled."""
        if self._reports or always:
            self._publish(StepReports(self._reports, [], CacheUse()))
            self._reports = []
