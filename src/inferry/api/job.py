"""The handle of one job."""

from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from inferry.core.events import Cancelled, Completed, Failed, Update
from inferry.core.generation import Generation
from inferry.core.status import JobPhase
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor

U = TypeVar("U")
R = TypeVar("R")


class BaseJob(Generic[U, R]):
    """A job with updates of one type, and a result of another."""

    def __init__(self, supervisor: Supervisor, job: JobState) -> None:
        self._supervisor = supervisor
        self._job = job

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}: {self.state}>"

    @property
    def id(self) -> str:
        return self._job.id

    @property
    def state(self) -> JobPhase:
        return self._supervisor.job_status(self._job).state

    def done(self) -> bool:
        return self._job.ending is not None

    def cancel(self) -> bool:
        """Returns False if the job had ended already."""
        return self._supervisor.cancel(self._job)

    def result(self, timeout: float | None = None) -> R:
        """Waits for the ending. A cancelled generation gives what it had produced.

        A failed job raises its error, whose `partial` is what it had produced.
        """
        if not self._job.wait(timeout=timeout):
            raise TimeoutError(f"the job {self.id} has not ended after {timeout} s")
        self._job.raise_failure()
        return self._produced()

    def __await__(self) -> Generator[Any, None, R]:
        """Gives the result. Cancelling the awaiting task cancels the job."""
        try:
            yield from self._job.wait_async().__await__()
        finally:
            self.cancel()
        return self.result()

    def __iter__(self) -> Iterator[U | Completed[R] | Cancelled[R] | Failed[R]]:
        seen = 0
        while True:
            self._job.wait(partial(self._has_more_than, seen))
            if not (updates := self._updates[seen:]):
                break
            seen += len(updates)
            yield from updates
        yield self._ending()

    async def __aiter__(self) -> AsyncIterator[U | Completed[R] | Cancelled[R] | Failed[R]]:
        seen = 0
        while True:
            await self._job.wait_async(partial(self._has_more_than, seen))
            if not (updates := self._updates[seen:]):
                break
            seen += len(updates)
            for update in updates:
                yield update
        yield self._ending()

    def _has_more_than(self, seen: int) -> bool:
        return len(self._updates) > seen

    def _ending(self) -> Completed[R] | Cancelled[R] | Failed[R]:
        if self._job.failure:
            return Failed(self._produced(), self._job.failure)
        if self._job.ending == "cancelled":
            return Cancelled(self._produced())
        return Completed(self._produced())

    @property
    def _updates(self) -> Sequence[U]:
        raise NotImplementedError

    def _produced(self) -> R:
        raise NotImplementedError


class Job(BaseJob[Update, Generation]):
    """A generation that has been submitted. `TextModel.submit` makes one.

    Iterate over it, with `for` or `async for`, to get its updates and then exactly one ending.
    Every iteration begins at the first event. The job runs whether anyone reads it or not.
    """

    @property
    def _updates(self) -> Sequence[Update]:
        return self._job.output.updates

    def _produced(self) -> Generation:
        return self._job.generation
