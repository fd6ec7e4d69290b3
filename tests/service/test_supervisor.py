"""Workers' lives: crashes, idleness, memory, queues and cores."""

import os
import signal
import time
import tracemalloc

import pytest
from msgspec.structs import replace

import inferry
from inferry.service import served_model
from inferry.service.budget import WORKER_OVERHEAD
from tests.support import ENDLESS, HELLO, eventually, has_exited

ROOM_FOR_TWO = WORKER_OVERHEAD * 3
SMALL = {"context": 64, "cache_tokens": 64}


def workers(session):
    return {worker.model: worker for worker in session.status().workers}


def shorten_stall_limit(session):
    """Only once its model has loaded, which may take any time on a busy machine."""
    pool = session._supervisor._pool
    pool._settings = replace(pool._settings, limits=inferry.Limits(stall_seconds=1))


def decoding(model):
    job = model.submit(HELLO, **ENDLESS)
    next(iter(job))
    return job


def test_a_crash_fails_only_its_own_jobs_and_keeps_their_output(session, tiny):
    doomed, spared = (session.text(tiny, name=name) for name in ("doomed", "spared"))
    job, other = decoding(doomed), decoding(spared)
    os.kill(workers(session)["doomed"].pid, signal.SIGKILL)
    with pytest.raises(inferry.WorkerError, match="SIGKILL") as caught:
        job.result()
    *updates, ending = job
    assert isinstance(ending, inferry.Failed)
    assert caught.value.partial.tokens == [token for each in updates for token in each.tokens] != []
    assert ending.finish_reason == "error"
    assert other.state == "decode"
    assert len(doomed.generate(HELLO, max_tokens=2).tokens) == 2


def test_a_job_sent_to_a_dying_worker_goes_to_the_next(session, tiny):
    model = session.text(tiny)
    model.load()
    (worker,) = session.status().workers
    os.kill(worker.pid, signal.SIGSTOP)
    job = model.submit(HELLO, max_tokens=2)
    os.kill(worker.pid, signal.SIGKILL)
    assert len(job.result().tokens) == 2


def test_a_worker_that_keeps_crashing_backs_off(session, tiny, monkeypatch):
    monkeypatch.setattr(served_model, "FIRST_BACKOFF_SECONDS", 2)
    model = session.text(tiny)
    for crashes, state in [(1, "unloaded"), (2, "backoff")]:
        model.load()
        os.kill(session.status().workers[0].pid, signal.SIGKILL)
        eventually(lambda: model.statistics().crashes == crashes)  # noqa: B023
        assert session.status().models[0].state == state
    job = model.submit(HELLO, max_tokens=2)
    assert (job.state, session.status().workers) == ("queued", [])
    assert len(job.result().tokens) == 2


def test_a_stalled_worker_is_replaced(session, tiny):
    model = session.text(tiny)
    model.load()
    shorten_stall_limit(session)
    job = decoding(model)
    (worker,) = session.status().workers
    os.kill(worker.pid, signal.SIGSTOP)
    with pytest.raises(inferry.WorkerError, match="stall_seconds"):
        job.result()
    eventually(lambda: has_exited(worker.pid))


@pytest.mark.parametrize("clients_return", [True, False])
def test_a_stall_is_noticed_although_its_clients_give_up(session, tiny, clients_return):
    model = session.text(tiny)
    model.load()
    shorten_stall_limit(session)
    (worker,) = session.status().workers
    os.kill(worker.pid, signal.SIGSTOP)
    model.submit(HELLO).cancel()

    def is_replaced():
        if clients_return:
            model.submit(HELLO).cancel()
        return has_exited(worker.pid)

    eventually(is_replaced)
    assert model.statistics().crashes == 1


def test_cancelled_requests_do_not_pile_up_behind_a_stuck_worker(session, tiny):
    model = session.text(tiny)
    model.load()
    worker = session._supervisor.served_model(model.name).worker
    os.kill(worker.pid, signal.SIGSTOP)
    tracemalloc.start()
    try:
        for _ in range(20):
            model.submit("a" * 2**20).cancel()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        os.kill(worker.pid, signal.SIGCONT)
    assert held < 6 * 2**20
    assert len(model.generate(HELLO, max_tokens=2).tokens) == 2


def test_a_worker_that_has_dropped_its_jobs_is_idle_and_not_stalled(session, tiny):
    model = session.text(tiny)
    decoding(model).cancel()
    served = session._supervisor.served_model(model.name)
    eventually(lambda: not served.awaits_worker)
    assert served.state == "idle"


def test_idle_trim_frees_the_cache_and_idle_unload_ends_the_process(tiny):
    with inferry.Session(idle_trim=1, idle_unload=3) as session:
        model = session.text(tiny, quant="f32")
        model.generate([[number] * 1000 for number in range(30)], max_tokens=1)
        (full,) = session.status().workers
        assert full.memory.cache_bytes > 2**24
        eventually(lambda: session.status().workers[0].memory.cache_bytes == 0)
        freed = full.memory.resident_bytes - session.status().workers[0].memory.resident_bytes
        assert freed >= full.memory.cache_bytes
        eventually(lambda: has_exited(full.pid))
        assert model.generate([1] * 1000, max_tokens=1).usage.cached_tokens == 0


def test_an_earlier_idle_spell_never_touches_new_work(tiny):
    with inferry.Session(idle_trim=0.1, idle_unload=0.5) as session:
        model = session.text(tiny)
        model.load()
        job = decoding(model)
        (before,) = session.status().workers
        time.sleep(1)
        assert (job.state, session.status().workers[0].pid) == ("decode", before.pid)


def test_unload_and_shutdown_are_refused_while_busy(session, tiny):
    model = session.text(tiny)
    for stop in (model.unload, session.shutdown):
        job = decoding(model)
        (worker,) = session.status().workers
        with pytest.raises(inferry.BusyError, match="unfinished"):
            stop()
        assert job.state == "decode"
        stop(force=True)
        assert job.state == "cancelled"
        assert has_exited(worker.pid)
    with pytest.raises(inferry.ShutdownError):
        model.load()


def test_the_least_recently_used_idle_model_is_evicted(tiny):
    with inferry.Session(memory=ROOM_FOR_TWO) as session:
        a, b, c = (session.text(tiny, name=name, **SMALL) for name in "abc")
        for model in (a, b, a, c):
            model.generate([5], max_tokens=1)
        assert set(workers(session)) == {"a", "c"}
        budget = session.status().budget
        assert budget.worker_bytes == sum(
            each.memory.reserved_bytes for each in workers(session).values()
        )
        assert budget.request_bytes == 0


def test_a_request_evicts_an_idle_model_too(tiny):
    with inferry.Session(memory="480MB") as session:
        idle, asked = (
            session.text(tiny, name="idle", **SMALL),
            session.text(tiny, name="asked", context=1024),
        )
        idle.load()
        job = asked.submit([5] * 1000, max_tokens=0, prompt_logprobs=True, logprobs=20, n=12)
        assert len(job.result().choices[11].prompt_logprobs) == 1000
        assert set(workers(session)) == {"asked"}


def test_a_load_waits_for_a_busy_model_and_is_not_starved(tiny):
    with inferry.Session(memory=WORKER_OVERHEAD * 2) as session:
        first, second = session.text(tiny, name="first"), session.text(tiny, name="second", **SMALL)
        busy = decoding(first)
        waiting = second.submit([5], max_tokens=1)
        eventually(lambda: session._supervisor.served_model("second").worker.needs)
        later = first.submit(HELLO, max_tokens=1)
        assert (busy.state, waiting.state, later.state) == ("decode", "loading", "queued")
        busy.cancel()
        later.result()
        assert waiting.state == "completed"


def test_what_cannot_fit_is_refused(tiny):
    with (
        inferry.Session(memory="100MB") as session,
        pytest.raises(inferry.MemoryBudgetError, match="100 MiB"),
    ):
        session.text(tiny).load()
    with inferry.Session(memory="248MB") as session:
        model = session.text(tiny)
        context = model.load().context
        assert 512 < context < 65536
        with pytest.raises(inferry.MemoryBudgetError, match="logits"):
            model.logits([5] * (context - 1))
        assert model.logits([5] * 100).shape[0] == 100
        assert session.status().budget.request_bytes == 0


def test_one_active_job_over_all_models_and_a_bounded_queue(tiny):
    with inferry.Session(max_active_jobs=1, limits={"queued_jobs": 2}) as session:
        a, b = session.text(tiny, name="a"), session.text(tiny, name="b")
        b.load()
        running = decoding(a)
        queued = [b.submit(HELLO, max_tokens=1, job_id=name) for name in ("x", "y")]
        with pytest.raises(inferry.OverloadedError, match="queued_jobs"):
            b.submit(HELLO)
        with pytest.raises(inferry.BusyError, match="id x"):
            a.submit(HELLO, job_id="x")
        assert [job.state for job in session.jobs()] == ["decode", "queued", "queued"]
        assert session.cancel("x").state == "cancelled"
        with pytest.raises(inferry.JobNotFoundError, match="finished"):
            session.cancel("x")
        assert [job.id for job in session.jobs()] == [running.id, "y"]
        running.cancel()
        assert [len(job.result().tokens) for job in queued] == [0, 1]


def test_a_job_can_be_cancelled_while_loading_and_in_prefill(session, tiny):
    model = session.text(tiny)
    for state in ("loading", "prefill"):
        job = model.submit([5] * 60000)
        eventually(lambda: job.state == state)  # noqa: B023
        job.cancel()
        assert job.result().tokens == []
    eventually(lambda: session.status().workers[0].blocks.used == 0)
    assert model.statistics().prefill_tokens < 60000


def test_busy_workers_share_the_cores(session, tiny):
    cores = session.status().cores
    jobs = [decoding(session.text(tiny, name=name)) for name in "ab"]
    assert sum(worker.threads for worker in session.status().workers) == max(2, cores)
    jobs[0].cancel()
    assert workers(session)["b"].threads == cores
