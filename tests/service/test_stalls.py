"""What counts as a worker's progress, by a clock that the tests move."""

import math
import time
from types import SimpleNamespace

import pytest

from inferry import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Accepted, CacheUse, Scheduled, StepReports
from inferry.core.requests import GenerateRequest, TextPrompt
from inferry.service import served_model, wire, worker_handle, worker_pool
from inferry.service.budget import Reservation
from inferry.service.job_state import JobState
from inferry.service.job_terms import JobTerms
from inferry.service.settings import Settings

PATIENCE = 7  # A client's, in seconds.


class StuckWorker(SimpleNamespace):
    """It says only what the test has it say."""

    __hash__ = object.__hash__

    def __init__(self):
        super().__init__(info=True, grant=None, needs=None, started_at=time.monotonic())
        self.stall_clock = worker_handle.StallClock()
        self.keep_alive = self.kill_at = math.inf
        self.unanswered_cancels = 0
        self.send = self.submit = self.kill = lambda *_: None

    def cancel(self, key):
        self.unanswered_cancels += 1


@pytest.mark.parametrize(
    ("report", "is_replaced"), [(None, True), (Accepted(1), True), (Scheduled(0), False)]
)
def test_an_engine_that_only_accepts_and_drops_jobs_has_stalled(monkeypatch, report, is_replaced):
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    for module in (served_model, worker_handle, worker_pool):
        monkeypatch.setattr(module, "time", clock)
    settings = Settings.of(None, None, "never", "never", None)
    pool = worker_pool.WorkerPool(settings, StuckWorker, id)
    model = pool.models["m"] = served_model.ServedModel("m", ModelOptions(source="m"))
    request = GenerateRequest(prompts=[TextPrompt("a")])

    def ask_and_give_up(key):
        job = JobState(str(key), "m", request, Reservation(pool.budget))
        job.key = key
        model.add(job, JobTerms())
        pool.reconcile()
        worker = model.worker
        if report:
            pool.receive(model, worker, StepReports([(key, report)], [], CacheUse()))
        clock.now += PATIENCE
        model.end(job, "cancelled")
        pool.reconcile()
        pool.receive(model, worker, wire.Dropped())
        clock.now += 3600  # Nobody waits, so this does not count.

    within_limit = Limits().stall_seconds // PATIENCE
    for key in range(within_limit):
        ask_and_give_up(key)
    assert model.statistics.crashes == 0
    ask_and_give_up(within_limit)
    assert model.statistics.crashes == is_replaced
