"""The contract between batch work and the place where it runs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from inferry.system.concurrency import Gate
from inferry.targets.pacing import Pacing
from inferry.targets.records import Completion, Row, RowReply, VisionRequest


class Target(Protocol):
    """A place that runs batch work: this process, a server over HTTP, or a Ray cluster.

    It takes two kinds of work: a row of a batch file, and the batch client's question about an
    image. It paces its own requests, so a caller only has to stay within `window`. A target
    serves one run, on one event loop.
    """

    window: Gate  # How many rows or items it wants in flight. Pass it to `for_each`.
    takes_pixels: bool  # Whether an image may be sent as it is. If not, it must be a data URI.

    async def fingerprints(self, models: Sequence[str | None]) -> list[str | None]:
        """For each name that work may ask for, text that changes with the weights behind it.

        It is None where the target cannot tell, as before a download. It needs no `connect`.
        """

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Work is sent only inside this context."""

    async def answer(self, row: Row) -> RowReply:
        """Runs one row, and waits for as long as the target is merely busy.

        A failure of the row's own comes back as a reply. It raises only where no other row would
        fare better, and that stops the run.
        """

    async def complete(self, request: VisionRequest) -> Completion:
        """Makes one try, and stops it early if its text begins to loop.

        A failure comes back in the completion, since the caller changes the request before it
        tries again. Cancelling the call stops the model's work.
        """


class VisionModel(NamedTuple):
    """A model that the batch client can use, wherever it runs."""

    identity: str  # Its source and options, by which OCR knows it where it has no fingerprint.
    make_target: Callable[[Pacing], Target]  # Called once for each run.
