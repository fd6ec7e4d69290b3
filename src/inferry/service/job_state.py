"""A job as the supervisor keeps it: its request, its output, and its one ending."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

import msgspec

from inferry.core.errors import Failure, InvalidRequestError, JobCancelledError
from inferry.core.events import Update
from inferry.core.reports import LogitsShape
from inferry.core.requests import GenerateRequest, Question, Request
from inferry.core.results import Answer, Generation
from inferry.core.status import JobPhase, JobStatus
from inferry.service.budget import Reservation
from inferry.service.job_output import Output, gather

T = TypeVar("T")


def _never() -> bool:
    return False


class JobState:
    """The supervisor changes it under its lock. Any thread may read it, or wait on it."""

    def __init__(
        self,
        job_id: str,
        model: str,
        request: Request,
        reservation: Reservation,
        working_bytes: int,
    ) -> None:
        self.id, self.model = job_id, model
        self.key = 0  # Its rank among all submissions, and its name on the wire.
        self.created = int(time.time())
        self.computes = not isinstance(request, Question)
        self.choices = (
            len(request.prompts) * request.n if isinstance(request, GenerateRequest) else 0
        )
        self.prompts = len(request.prompts) if isinstance(request, GenerateRequest) else 1
        self.request = _encode(request)
        reservation.grow(len(self.request) + working_bytes, "the request")
        self._reservation, self.owns_reservation = reservation, True
        self.output = Output(reservation)
        self.retried = False
        self.answer: Answer | None = None
        self.failure: Failure | None = None
        self.ending: JobPhase | None = None
        self._ended_at: float | None = None
        self._watchers: dict[object, Callable[[], None]] = {}

    @property
    def seconds(self) -> float:
        return (self._ended_at or time.monotonic()) - self.output.submitted_at

    def end(self, ending: JobPhase, failure: Failure | None = None) -> None:
        """Every choice that is still open gets its last update."""
        updates = self.output.updates
        if ending != "completed":
            closed = {update.choice for update in updates if update.finish_reason}
            last = Update(finish_reason="stop", stop_reason="cancelled")
            last = Update(finish_reason="error") if failure else last
            still_open = (index for index in range(self.choices) if index not in closed)
            updates += [msgspec.structs.replace(last, choice=index) for index in still_open]
        if failure and self.output.stages:
            message = f"in the {self.output.stages[-1].stage} stage: {failure.message}"
            failure = msgspec.structs.replace(failure, message=message)
        self.request = b""
        if self.owns_reservation:
            self._reservation.release()
        self.failure, self._ended_at = failure, time.monotonic()
        self.ending = ending  # Last, so that a reader who sees it sees all the rest.
        self.notify()

    @cached_property
    def generation(self) -> Generation:
        """Only once it has ended."""
        assert self._ended_at is not None
        return Generation(
            choices=gather(self.output.updates, self.choices),
            usage=self.output.usage(),
            timings=self.output.timings(self._ended_at),
        )

    def raise_failure(self) -> None:
        """Raises if it has ended with no result. A cancelled generation has one."""
        if self.failure:
            error = self.failure.exception()
            error.partial = self.generation if self.choices else None
            raise error
        if self.ending == "cancelled" and not self.choices:
            raise JobCancelledError(f"the job {self.id} was cancelled")

    def answer_as(self, kind: type[T]) -> T:
        self.raise_failure()
        assert isinstance(self.answer, kind)
        return self.answer

    def logits(self) -> tuple[LogitsShape, mmap.mmap]:
        self.raise_failure()
        assert self.output.shape is not None
        assert self.output.logits is not None
        return self.output.shape, self.output.logits

    async def updates_after_async(self, seen: int) -> list[Update]:
        """Waits for more updates. None are left once it has ended."""
        await self.wait_async(lambda: len(self.output.updates) > seen)
        return self.output.updates[seen:]

    def status(self, waiting: JobPhase) -> JobStatus:
        """`waiting` is its state until its prefill begins."""
        output = self.output
        state = "decode" if output.first_token_at else "prefill" if output.scheduled_at else waiting
        latest = output.stages[-1] if output.stages else None
        return JobStatus(
            id=self.id,
            model=self.model,
            state=self.ending or (latest.stage if latest else state),
            created=self.created,
            seconds=self.seconds,
            prompt_tokens=output.prompt_tokens,
            completion_tokens=output.completion_tokens,
            step=latest.step if latest else None,
            total=latest.total if latest else None,
        )

    def notify(self) -> None:
        for watcher in self._watchers.copy().values():
            watcher()

    def wait(self, ready: Callable[[], object] = _never, timeout: float | None = None) -> bool:
        """Waits for the ending, or for `ready` to hold. Returns False on a timeout."""
        event = threading.Event()
        with self._watching(ready, event.set):
            return event.wait(timeout)

    async def wait_async(self, ready: Callable[[], object] = _never) -> None:
        import asyncio  # A caller with a loop has it already, and others need not pay for it.

        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)

        with self._watching(ready, wake):
            await event.wait()

    @contextlib.contextmanager
    def _watching(self, ready: Callable[[], object], wake: Callable[[], None]) -> Iterator[None]:
        def check() -> None:
            if self.ending or ready():
                wake()

        self._watchers[check] = check
        try:
            check()
            yield
        finally:
            del self._watchers[check]


def _encode(request: Request) -> bytes:
    try:
        return msgspec.msgpack.encode(request)
    except UnicodeEncodeError as error:
        code = ord(error.object[error.start])
        raise InvalidRequestError(
            f"the request has U+{code:04X}, half of a surrogate pair, so it is not valid text"
        ) from None
    except (TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"the request has a value that cannot be sent: {error}") from None
