"""Telling a target's passing fault from a request's own, and waiting where the user can see it."""

import asyncio
import logging
import math
import time

from inferry.core.errors import DownloadError
from inferry.system.files import printable
from inferry.targets.pacing import Backoff

GATEWAY_STATUSES = (502, 504)  # A proxy says these while the server behind it is away.
# Any other error may be every request's own, so it is waited out for no longer than this.
ERROR_PATIENCE_SECONDS = 30
NOTICE_SECONDS = 15  # Between two lines in the log.
FIRST_WAIT = 0.5
LONGEST_WAIT = 10

log = logging.getLogger("inferry")


def outage_backoff(timeout: float) -> Backoff:
    return Backoff(FIRST_WAIT, min(LONGEST_WAIT, timeout), longest_asked=timeout, doubles=True)


def is_gateway_error(status: int | None, code: str | None) -> bool:
    """We also give a 502 to a model that does not download, and to a reply that is no JSON."""
    return status in GATEWAY_STATUSES and code not in (DownloadError.code, "broken_reply")


class TargetHealth:
    """What the requests of one run have seen of their target."""

    def __init__(self) -> None:
        self.answers = 0
        self.outage_seconds = 0.0  # The longest that a request has waited since the last answer.
        self._noticed_at = -math.inf

    def note_answer(self) -> None:
        """Call it when the target has dealt with a request, even by refusing it."""
        self.answers += 1
        self.outage_seconds = 0.0

    def announce_wait(self, cause: str, seconds: float) -> None:
        """Many requests wait at once, and one line speaks for them all."""
        now = time.monotonic()
        if now - self._noticed_at >= NOTICE_SECONDS:
            self._noticed_at = now
            log.warning("%s; trying again in %.3g s", printable(cause), seconds)


class Retries:
    """One request's failed tries."""

    def __init__(self, health: TargetHealth, backoff: Backoff) -> None:
        self.count = 0
        self._health = health
        self._backoff = backoff
        self._answers_at_last_wait: int | None = None
        self._waited = 0.0  # Since the target last answered any request.

    def others_were_answered(self) -> bool:
        """Whether the target has worked since this request's previous failure."""
        return self._answers_at_last_wait not in (None, self._health.answers)

    def is_within(self, patience: float) -> bool:
        """Whether the run has waited less than so many seconds for any answer."""
        return self._health.outage_seconds < patience

    def excuses(self, patience: float) -> bool:
        """Whether the failure that has just come is taken for the target's, and costs no try."""
        return not self.others_were_answered() and self.is_within(patience)

    async def wait(self, cause: str, retry_after: float | None = None) -> None:
        health = self._health
        if self.others_were_answered():
            self._waited = 0.0
        self._answers_at_last_wait = health.answers
        self.count += 1
        seconds = self._backoff.seconds(self.count, retry_after)
        health.announce_wait(cause, seconds)
        await asyncio.sleep(seconds)
        if not self.others_were_answered():
            self._waited += seconds
            health.outage_seconds = max(health.outage_seconds, self._waited)
