"""What the clients saw, to be compared with itself and with the server's log."""

import re
import threading
from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.soak.cases import Case
from benchmarks.soak.routes import ROUTES

SENT = "requests sent"

_LOGGED_JOB = re.compile(r" id=(soak-\S+) model=\S+ job=(\w+)")
# The errors that the faults explain. Any other is a failure of the soak.
_EXPECTED_ERROR = re.compile(r"SIGKILL|has stalled|has changed|was cancelled|cannot keep")


class _Answer(NamedTuple):
    job_id: str | None  # A batch's row has none in the log.
    text: str


class Ledger:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.failures: list[str] = []
        self._answers: defaultdict[Case, list[_Answer]] = defaultdict(list)
        self._lock = threading.Lock()

    def count(self, outcome: str) -> None:
        with self._lock:
            self.outcomes[outcome] += 1

    def require(self, holds: object, failure: str) -> None:
        if not holds:
            self.failures.append(failure[:600])

    def answered(self, route: str, case: Case, job_id: str | None, text: str) -> None:
        self.count(f"{route}: answered")
        with self._lock:
            self._answers[case].append(_Answer(job_id, text))

    def failed(self, route: str, error: object) -> None:
        self.count(f"{route}: failed")
        self.require(_EXPECTED_ERROR.search(str(error)), f"{route}: no fault explains {error}")

    def check_against(self, log: str) -> None:
        """Each request is in the log once, and all the whole replies to one case are the same."""
        requests = self.outcomes[SENT]
        lines = sum(log.count(f" POST {route.path} ") for route in ROUTES.values())
        self.require(lines == requests, f"{requests} requests left {lines} lines in the log")
        logged = _LOGGED_JOB.findall(log)
        endings = dict(logged)
        self.require(len(endings) == len(logged), "a job ended more than once")
        self.require("None" not in endings.values(), "a job outlasted its request")
        self.require("Traceback" not in log, log.partition("Traceback")[2])

        for case, answers in self._answers.items():
            whole = []
            for job_id, text in answers:
                ending = endings.get(job_id) if job_id else "completed"
                # A cancelled job answers with what it has.
                self.require(ending in ("completed", "cancelled"), f"{job_id} was {ending}")
                if ending == "completed":
                    whole.append(text)
            self.outcomes["replies compared with an earlier one"] += len(whole[1:])
            self.require(len(set(whole)) <= 1, f"replies differ: {set(whole)} to {case}")
