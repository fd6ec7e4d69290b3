"""A job as the supervisor keeps it: its request, its output, and its one ending."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import TypeVar

import msgspec

from inferry.core.errors import Failure, InvalidRequestError, JobCancelledError
from inferry.core.events import Update
from inferry.core.generation import Generation
from inferry.core.reports import LogitsShape
from inferry.core.requests import GenerateRequest, Question, Request
from inferry.core.results import Answer
from inferry.core.status import JobPhase, JobStatus
from inferry.service.budget import Reservation
from inferry.service.job_output import JobOutput, gather
from inferry.service.request_memory import tokenizing_bytes

T = TypeVar("T")

# The id of the composite job that the running task works for. The tasks and threads that it starts
# inherit the value, so the jobs that they submit know their parent.
parent_job: ContextVar[str | None] = ContextVar("inferry.parent_job", default=None)


def _never() -> bool:
    return False


class JobState:
    """One job, from its submission to its ending, with all that it has produced.

    A job with no request is composite: no worker sees it, and it stands for work that its caller
    does through other jobs, such as reading a document page by page.

    The supervisor changes a job under its lock. Any thread may read it, or wait on it.
    """

    def __init__(
        self,
        job_id: str,
        model: str,
        request: Request | None,
        reservation: Reservation,
        working_bytes: int = 0,
    ) -> None:
        self.id = job_id
        self.model = model
        self.key = 0  # Its rank among all submissions, and its name on the wire.
        self.created = int(time.time())
        self.is_composite = request is None
        self.parent = parent_job.get()
        self.parts_done: int | None = None  # Of a composite job, once its caller has counted them.
        self.parts: int | None = None
        # Whether it takes a place in the engine's batch. A question, such as to tokenize, does not.
        self.computes = not (request is None or isinstance(request, Question))
        self.prompts = 1
        self.choices = 0  # Only a generation has any.
        if isinstance(request, GenerateRequest):
            self.prompts = len(request.prompts)
            self.choices = self.prompts * request.n
        self.encoded_request = b"" if request is None else _encode(request)
        tokenizing = tokenizing_bytes(request, len(self.encoded_request))
        what = "tokenizing the request" if tokenizing else "the request"
        reservation.grow(len(self.encoded_request) + working_bytes + tokenizing, what)
        if self.computes:  # It may wait long, and the worker tokenizes one long text at a time.
            reservation.grow(-tokenizing, "")
        self._reservation = reservation
        self.owns_reservation = True  # If so, its ending releases it.
        self.output = JobOutput(reservation)
        self.retried = False  # Whether it has been passed on from a worker that crashed.
        self.answer: Answer | None = None
        self.failure: Failure | None = None
        self.ending: JobPhase | None = None
        self._ended_at: float | None = None
        self._watchers: dict[object, Callable[[], None]] = {}

    @property
    def seconds(self) -> float:
        return (self._ended_at or time.monotonic()) - self.output.submitted_at

    def end(self, ending: JobPhase, failure: Failure | None = None) -> None:
        """Records the ending, and wakes whoever waits for it."""
        if ending != "completed":
            self._close_choices(failed=failure is not None)
        if failure and self.output.stages:
            message = f"in the {self.output.stages[-1].stage} stage: {failure.message}"
            failure = msgspec.structs.replace(failure, message=message)
        self.encoded_request = b""
        if self.owns_reservation:
            self._reservation.release()
        self.failure = failure
        self._ended_at = time.monotonic()
        self.ending = ending  # Last, so that a reader who sees it sees all the rest.
        self.notify()

    def _close_choices(self, *, failed: bool) -> None:
        """Gives every choice that is still open its last update."""
        if failed:
            last = Update(finish_reason="error")
        else:
            last = Update(finish_reason="stop", stop_reason="cancelled")
        closed = {update.choice for update in self.output.updates if update.finish_reason}
        self.output.updates += [
            msgspec.structs.replace(last, choice=index)
            for index in range(self.choices)
            if index not in closed
        ]

    @cached_property
    def generation(self) -> Generation:
        """The whole result of a generation. Ask for it only once the job has ended."""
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
        """Waits for updates past the first `seen`. An empty list means that the job has ended."""
        await self.wait_async(lambda: len(self.output.updates) > seen)
        return self.output.updates[seen:]

    def status(self, waiting: JobPhase) -> JobStatus:
        """Describes the job. `waiting` is the state to give if no worker has begun it."""
        output = self.output
        latest = output.stages[-1] if output.stages else None
        return JobStatus(
            id=self.id,
            model=self.model,
            state=self._phase() or waiting,
            created=self.created,
            seconds=self.seconds,
            prompt_tokens=output.prompt_tokens,
            completion_tokens=output.completion_tokens,
            step=latest.step if latest else self.parts_done,
            total=latest.total if latest else self.parts,
            parent=self.parent,
        )

    def _phase(self) -> JobPhase | None:
        if self.ending:
            return self.ending
        if self.is_composite:
            return "reading"
        if self.output.stages:
            return self.output.stages[-1].stage
        if self.output.first_token_at:
            return "decode"
        if self.output.scheduled_at:
            return "prefill"
        return None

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

        loop = asyncio.get_running_loop()
        event = asyncio.Event()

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
