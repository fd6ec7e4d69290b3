"""How long a worker stays, and how it leaves."""

import math
import os
import signal
import time

import pytest

import inferry
from inferry.core.requests import DescribeRequest, GenerateRequest, TokenPrompt
from inferry.core.sampling import Sampling
from inferry.service import worker_handle
from inferry.service.budget import Reservation
from inferry.service.settings import idle_seconds
from tests.support import ENDLESS, HELLO, eventually, has_exited


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("never", math.inf), (" Never", math.inf), (math.inf, math.inf), ("2.5", 2.5), (0, 0)],
)
def test_idleness_is_seconds_or_never(given, seconds):
    assert idle_seconds("idle_trim", given) == seconds


@pytest.mark.parametrize("given", ["soon", "nan", -1, None, True])
def test_other_idleness_is_refused_by_name(given):
    with pytest.raises(inferry.InvalidRequestError, match="idle_unload must be"):
        inferry.Session(idle_unload=given)


def test_never_sets_no_timer_and_an_unload_can_wait_for_the_jobs(tiny):
    with inferry.Session(idle_trim="never", idle_unload="never") as session:
        model = session.text(tiny)
        model.generate(HELLO, max_tokens=1)
        assert session._supervisor._due == math.inf

        job = model.submit(HELLO, **ENDLESS)
        next(iter(job))
        (worker,) = session.status().workers
        process = session._supervisor.served_model(model.name).worker._process
        session._supervisor.unload_when_idle(model.name)
        assert job.state == "decode"
        job.cancel()
        eventually(lambda: has_exited(worker.pid))
        assert process.wait() == 0  # It was asked to exit, and not killed.


def test_a_request_says_how_long_its_model_stays(tiny):
    with inferry.Session(idle_unload=0) as session:
        supervisor, model = session._supervisor, session.text(tiny)
        served = supervisor.served_model(model.name)

        def ask(request):
            job = supervisor.submit(model.name, request)
            job.wait()
            job.raise_failure()

        def generate(keep_alive):
            one_token = Sampling(max_tokens=1)
            ask(
                GenerateRequest(
                    prompts=[TokenPrompt([5])], sampling=one_token, keep_alive=keep_alive
                )
            )

        ask(DescribeRequest(keep_alive=-1))
        worker = served.worker
        assert session.status().workers[0].expires_at is None
        before = time.time()
        generate(1000)
        generate(None)  # It leaves the time as it is.
        assert before + 1000 <= session.status().workers[0].expires_at <= time.time() + 1000
        generate(0)
        eventually(lambda: has_exited(worker.pid))
        assert model.statistics().loads == 1


def test_a_worker_that_does_not_exit_when_stopped_is_killed(session, tiny, monkeypatch):
    monkeypatch.setattr(worker_handle, "STOP_SECONDS", 0.2)
    model = session.text(tiny)
    model.load()
    (worker,) = session.status().workers
    os.kill(worker.pid, signal.SIGSTOP)
    model.unload()
    assert has_exited(worker.pid)


def test_a_request_does_not_wait_for_a_stopped_workers_memory(session, tiny, monkeypatch):
    monkeypatch.setattr(worker_handle, "STOP_SECONDS", 3600)
    model = session.text(tiny)
    model.load()
    (worker,) = session.status().workers
    os.kill(worker.pid, signal.SIGSTOP)
    session._supervisor.unload_when_idle(model.name)
    budget = session._supervisor.budget
    Reservation(budget).grow(budget.total - 1, "a request")
    eventually(lambda: has_exited(worker.pid))
