"""What the handles of all kinds of model share."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from inferry.core import requests
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.results import ModelInfo
from inferry.core.status import Statistics
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor

T = TypeVar("T")


class Handle:
    """A program's reference to one model of a session. The model itself lives in a worker."""

    def __init__(self, supervisor: Supervisor, model: str) -> None:
        self._supervisor = supervisor
        self._model = model
        self.name = model

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def load(self) -> ModelInfo:
        """Loads the model if it is not loaded, and says how it was."""
        return self._ask(requests.DescribeRequest(), ModelInfo)

    def unload(self, *, force: bool = False) -> None:
        """Ends the worker process. Unfinished jobs refuse it, unless `force` cancels them."""
        self._supervisor.unload(self._model, force)

    def statistics(self) -> Statistics:
        """The model's totals, over all of its workers."""
        return self._supervisor.served_model(self._model).statistics.snapshot()

    def _submit(self, request: requests.Request) -> JobState:
        return self._supervisor.submit(self._model, request)

    def _ask(self, request: requests.Request, kind: type[T]) -> T:
        """Waits for one request's answer, which is of the type `kind`."""
        (job,) = self._run([request])
        return job.answer_as(kind)

    def _run(self, batch: Iterable[requests.Request]) -> Iterator[JobState]:
        """Gives ended jobs in order, with enough in flight to keep the engine's batch full.

        A failure or an interruption cancels the rest.
        """
        most = min(4 * MOST_SEQUENCES, self._supervisor.limits.queued_jobs)
        in_flight: deque[JobState] = deque()
        remaining = iter(batch)
        try:
            while True:
                for request in islice(remaining, most - len(in_flight)):
                    in_flight.append(self._submit(request))
                if not in_flight:
                    return
                in_flight[0].wait()
                in_flight[0].raise_failure()
                yield in_flight.popleft()
        finally:
            for job in in_flight:
                self._supervisor.cancel(job)
