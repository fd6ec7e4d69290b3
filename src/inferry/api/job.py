"""The handle of one job."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from inferry.api.parsing import Parser
from inferry.core.events import Cancelled, Completed, Failed, Update
from inferry.core.generation import Generation, attach_parser
from inferry.core.status import JobPhase
from inferry.service.job_state import JobState
from inferry.service.supervisor import Supervisor

if TYPE_CHECKING:
    import asyncio

U = TypeVar("U")
R = TypeVar("R")


class BaseJob(Generic[U, R]):
    """A job with updates of one type, and a result of another."""

    def __init__(self, supervisor: Supervisor, job: JobState) -> None:
        self._supervisor = supervisor
        self._job = job

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}: {self.state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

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

    def __aiter__(self) -> AsyncIterator[U | Completed[R] | Cancelled[R] | Failed[R]]:
        """Cancelling the task that iterates cancels the job. A `break` does not."""
        # A task that is cancelled in the body of its loop only drops the iterator, as a `break`
        # does. The two can be told apart only at that moment, by asking the task.
        reader = _ReadingTask()
        events = self._events_async(reader)
        weakref.finalize(events, reader.call_if_cancelled, self.cancel).atexit = False
        return events

    async def _events_async(
        self, reader: "_ReadingTask"
    ) -> AsyncIterator[U | Completed[R] | Cancelled[R] | Failed[R]]:
        import asyncio  # A caller with a loop has it already, and others need not pay for it.

        reader.watch(asyncio.current_task())
        seen = 0
        while True:
            try:
                await self._job.wait_async(partial(self._has_more_than, seen))
            except asyncio.CancelledError:
                self.cancel()
                raise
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


class _ReadingTask:
    """The asyncio task that iterates over a job."""

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._earlier_cancellations = 0

    def watch(self, task: "asyncio.Task[Any] | None") -> None:
        self._task = task
        self._earlier_cancellations = task.cancelling() if task else 0

    def call_if_cancelled(self, action: Callable[[], object]) -> None:
        """The action waits for the task's loop, since a finalizer may run under any lock."""
        if self._task and self._task.cancelling() > self._earlier_cancellations:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._task.get_loop().call_soon_threadsafe(action)


class Job(BaseJob[Update, Generation]):
    """A generation that has been submitted. `TextModel.submit` makes one.

    Iterate over it, with `for` or `async for`, to get its updates and then exactly one ending.
    Every iteration begins at the first event. The job runs whether anyone reads it or not, until
    it is cancelled, as it is by the end of a `with` block.
    """

    def __init__(self, supervisor: Supervisor, job: JobState, parser: Parser | None) -> None:
        super().__init__(supervisor, job)
        self._parser = parser

    @property
    def _updates(self) -> Sequence[Update]:
        return self._job.output.updates

    def _produced(self) -> Generation:
        attach_parser(self._job.generation.choices, self._parser)
        return self._job.generation
