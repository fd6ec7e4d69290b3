"""The ids of jobs whose clients name them in `X-Request-Id`."""

import secrets
from collections.abc import Callable

from inferry.service.supervisor import check_job_id

KEPT_CHARACTERS = 180  # Of an id that gets a suffix, so that it stays a valid one.


class JobIds:
    """Gives each running request an id of its own, and remembers which one it asked for.

    A proxy or a tracer may send one `X-Request-Id` with many requests. The first gets that id, and
    the others get it with a suffix. Only the event loop's thread may call this.
    """

    def __init__(self) -> None:
        self._requested: dict[str, str] = {}  # By the id that was given, oldest first.

    def claim(self, requested: str, is_taken: Callable[[str], bool]) -> str:
        """`is_taken` tells whether something other than a running request has an id."""
        job_id = check_job_id(requested)
        while job_id in self._requested or is_taken(job_id):
            job_id = f"{requested[:KEPT_CHARACTERS]}-{secrets.token_hex(6)}"
        self._requested[job_id] = requested
        return job_id

    def release(self, job_id: str) -> None:
        del self._requested[job_id]

    def requested_as(self, requested: str) -> list[str]:
        """The ids of the running requests that asked for this one, oldest first."""
        return [job_id for job_id, asked in self._requested.items() if asked == requested]
