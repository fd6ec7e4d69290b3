"""What the handles of all kinds of model share."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from inferry.core import requests
from inferry.core.limits import MOST_SEQUENCES, Limits
from inferry.core.results import ModelInfo
from inferry.core.status import Statistics
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor

T = TypeVar("T")


class Handle:
    def __init__(self, supervisor: Supervisor, model: str) -> None:
        self._supervisor, self._model = supervisor, model
        self.name = model

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def limits(self) -> Limits:
        """The limits of the session that the model belongs to."""
        return self._supervisor.limits

    def load(self) -> ModelInfo:
        """Loads the model if it is not loaded, and says how it was."""
        return self._ask(requests.DescribeRequest(), ModelInfo)

    def unload(self, *, force: bool = False) -> None:
        """Ends the worker process. Unfinished jobs refuse it, unless `force` cancels them."""
        self._supervisor.unload(self._model, force)

    def statistics(self) -> Statistics:
        """The model's totals, over all of its workers."""
        return self._supervisor.slot(self._model).statistics.snapshot()

    def _submit(self, request: requests.Request) -> JobState:
        return self._supervisor.submit(self._model, request)

    def _ask(self, request: requests.Request, kind: type[T]) -> T:
        (ticket,) = self._run([request])
        return ticket.answer_as(kind)

    def _run(self, batch: Iterable[requests.Request]) -> Iterator[JobState]:
        """Gives ended jobs in order, with enough in flight to keep the engine's batch full.

        A failure or an interruption cancels the rest.
        """
        most = min(4 * MOST_SEQUENCES, self._supervisor.limits.queued_jobs)
        flying: deque[JobState] = deque()
        remaining = iter(batch)
        try:
            while True:
                while len(flying) < most and (request := next(remaining, None)) is not None:
                    flying.append(self._submit(request))
                if not flying:
                    return
                flying[0].wait()
                flying[0].raise_failure()
                yield flying.popleft()
        finally:
            for ticket in flying:
                self._supervisor.cancel(ticket)
