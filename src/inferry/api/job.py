"""The handle of one generation."""

from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from inferry.core.events import Cancelled, Completed, Event, Failed
from inferry.core.results import Generation
from inferry.core.status import JobState
from inferry.service.supervisor import Supervisor
from inferry.service.ticket import Ticket


class Job:
    """Iterate over it, with `for` or `async for`, to get its updates and then exactly one ending.

    Every iteration begins at the first event. The job runs whether anyone reads it or not.
    """

    def __init__(self, supervisor: Supervisor, ticket: Ticket) -> None:
        self._supervisor, self._ticket = supervisor, ticket

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.state}>"

    @property
    def id(self) -> str:
        return self._ticket.id

    @property
    def state(self) -> JobState:
        return self._supervisor.job_status(self._ticket).state

    def done(self) -> bool:
        return self._ticket.ending is not None

    def cancel(self) -> bool:
        """Returns False if the job had ended already."""
        return self._supervisor.cancel(self._ticket)

    def result(self, timeout: float | None = None) -> Generation:
        """Waits for the ending. A cancelled job gives what it had produced.

        A failed job raises its error, whose `partial` is what it had produced.
        """
        if not self._ticket.wait(timeout=timeout):
            raise TimeoutError(f"the job {self.id} has not ended after {timeout} s")
        self._ticket.raise_failure()
        return self._ticket.generation

    def __await__(self) -> Generator[Any, None, Generation]:
        """Gives the result. Cancelling the awaiting task cancels the job."""
        try:
            yield from self._ticket.wait_async().__await__()
        finally:
            self.cancel()
        return self.result()

    def __iter__(self) -> Iterator[Event]:
        ticket, seen = self._ticket, 0
        while updates := ticket.updates_after(seen):
            seen += len(updates)
            yield from updates
        yield self._ending()

    async def __aiter__(self) -> AsyncIterator[Event]:
        ticket, seen = self._ticket, 0
        while updates := await ticket.updates_after_async(seen):
            seen += len(updates)
            for update in updates:
                yield update
        yield self._ending()

    def _ending(self) -> Event:
        ticket = self._ticket
        if ticket.failure:
            return Failed(ticket.generation, ticket.failure)
        return (Cancelled if ticket.ending == "cancelled" else Completed)(ticket.generation)
