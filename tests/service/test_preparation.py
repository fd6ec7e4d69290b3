"""Jobs that are slow to prepare: they hold up no quick one, and cost nothing once cancelled."""

import queue
import threading
from types import SimpleNamespace

import pytest

from inferry.checkpoints.hub import open_folder
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.errors import JobCancelledError
from inferry.core.options import ModelOptions
from inferry.core.reports import Accepted, CacheUse, StepReports
from inferry.core.requests import Constraint, GenerateRequest, TextPrompt
from inferry.service.budget import Budget, Reservation
from inferry.service.job_state import JobState
from inferry.service.job_terms import JobTerms
from inferry.service.preparation import Preparations
from inferry.service.served_model import MOST_PREPARING, ServedModel
from inferry.service.worker_handle import StallClock
from inferry.system.turns import Cancellation, Turns
from tests.support import eventually

SHORT = GenerateRequest(prompts=[TextPrompt("a")])
LONG = GenerateRequest(prompts=[TextPrompt("a" * 20_000)])
GUIDED = GenerateRequest(prompts=SHORT.prompts, constraint=Constraint("regex", "a", "regex"))


def dispatch_all(model):
    keys = []
    while job := model.next_job():
        model.dispatch(job)
        keys.append(job.key)
    return keys


@pytest.mark.parametrize("slow", [LONG, GUIDED])
def test_slow_jobs_leave_room_in_the_worker_for_a_quick_one(slow):
    model = ServedModel("m", ModelOptions(source="m"))
    model.worker = SimpleNamespace(
        info=True, needs=None, unanswered_cancels=0, stall_clock=StallClock(), submit=lambda *_: 0
    )
    budget = Budget(2**30, id)
    for key, request in enumerate([*[slow] * 100, SHORT]):
        job = JobState(str(key), "m", request, Reservation(budget))
        job.key = key
        model.add(job, JobTerms.of(request, len(job.encoded_request)))
    assert dispatch_all(model) == [*range(MOST_PREPARING), 100]
    assert model.receive(StepReports([(0, Accepted(1))], [], CacheUse()))
    assert dispatch_all(model) == [MOST_PREPARING]


def test_cancelled_jobs_are_dropped_before_their_turn():
    turns, tokenized, delivered = Turns(1), [], queue.SimpleQueue()

    def prepare(request):
        with turns.take():
            tokenized.append(request)

    preparations = Preparations(prepare, delivered.put)
    with turns.take():
        for key in range(10):
            preparations.add(key, f"request {key}")
        preparations.cancel(0)  # It never gets a thread.
        preparations.start()
        eventually(lambda: len(turns._waiting) == 9)
        for key in range(1, 9):
            preparations.cancel(key)
        for _ in range(1, 9):  # Their threads are free while the turn is still taken.
            dropped = delivered.get(timeout=30)
            assert isinstance(dropped.outcome.exception(), JobCancelledError)
            assert not preparations.claim(dropped)
    assert preparations.claim(delivered.get(timeout=30))
    assert tokenized == ["request 9"]


def test_a_cancelled_job_does_not_tokenize_its_long_prompt(tiny):
    tokenizer = Tokenizer(open_folder(str(tiny)))
    cancellation = Cancellation()
    with cancellation.applied():
        assert tokenizer.encode(LONG.prompts[0].text, add_special_tokens=False).ids
        cancellation.cancel()  # As if while its template was being rendered.
        with pytest.raises(JobCancelledError):
            tokenizer.encode(LONG.prompts[0].text, add_special_tokens=False)


def test_small_work_takes_its_turn_before_large_work():
    turns, order = Turns(1), []

    def work(size):
        with turns.take(size):
            order.append(size)

    sizes = [10**9, 10**8, 10]
    threads = [threading.Thread(target=work, args=[size]) for size in sizes]
    with turns.take():
        for thread in threads:
            thread.start()
        eventually(lambda: len(turns._waiting) == len(sizes))
    for thread in threads:
        thread.join()
    assert order == sorted(sizes)
