"""Cancelling, leaving, crashing and stopping, on real sockets."""

import http.client
import json
import os
import re
import signal

import filelock
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ENDLESS, data_uri, eventually, has_exited, pages
from tests.support.server import inferry, serve

COMPLETIONS = "/v1/completions"
OCR = "/v1/ocr"
BODIES = {"decode": {"prompt": "Hi", **ENDLESS}, "prefill": {"prompt": [5] * 60000}}
BODIES["queued"] = BODIES["decode"]


@pytest.fixture(scope="module")
def single(tiny):
    flags = ["--max-active-jobs", 1, "--limit", "queued_jobs=1", "--limit", "client_seconds=2"]
    with serve("-m", f"tiny={tiny}", *flags, key="secret") as server:
        yield server


def start(server, job_id, state="decode", **body):
    connection = server.send(COMPLETIONS, job_id, **BODIES[state] | body)
    eventually(lambda: server.job_state(job_id) == state)
    return connection


def read(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        text = response.read().decode()
    if not text.startswith("data: "):
        return response.status, json.loads(text)
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return response.status, [each if each == "[DONE]" else json.loads(each) for each in data]


def settles(server):
    eventually(
        lambda: not server.get("/v1/jobs")["data"] and server.worker()["blocks"]["used"] == 0
    )
    eventually(lambda: server.get("/v1/system")["budget"]["request_bytes"] == 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_cancels_its_job(single, state, stream):
    ahead = start(single, "ahead") if state == "queued" else None
    start(single, "leaver", state, stream=stream).close()
    eventually(lambda: single.job_state("leaver") is None)
    if ahead:
        assert single.job_state("ahead") == "decode"
        ahead.close()
    settles(single)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["queued", "decode"])
def test_a_job_cancelled_by_id_ends_normally(single, state, stream):
    ahead = start(single, "ahead") if state == "queued" else None
    connection = start(single, "a/b", state, stream=stream)
    assert single.post("/v1/jobs/other/cancel").status_code == 404
    assert single.post("/v1/jobs/a/b/cancel").json()["state"] == "cancelled"
    status, reply = read(connection)
    assert status == 200
    assert not stream or reply.pop() == "[DONE]"
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "cancelled")
    assert state == "queued" or stream or reply["usage"]["completion_tokens"] > 0
    assert "finished" in single.post("/v1/jobs/a/b/cancel").json()["error"]["message"]
    if ahead:
        ahead.close()
    settles(single)


@pytest.mark.parametrize("by_own_id", [False, True])
def test_requests_with_one_id_all_run_and_each_can_be_cancelled(server, by_own_id):
    def running():
        jobs = server.get("/v1/jobs")["data"]
        return [job["id"] for job in jobs if job["state"] == "decode"]

    first = start(server, "trace")
    second = server.send(COMPLETIONS, "trace", **BODIES["decode"])
    eventually(lambda: len(running()) == 2)
    ids = running()
    assert re.fullmatch("trace trace-[0-9a-f]+", " ".join(ids))
    jobs = list(zip((first, second), ids, strict=True))
    if by_own_id:
        jobs.reverse()
    while jobs:
        connection, job_id = jobs.pop(0)
        assert server.post(f"/v1/jobs/{job_id if by_own_id else 'trace'}/cancel").is_success
        _, reply = read(connection)
        assert (reply["id"], reply["choices"][0]["stop_reason"]) == (job_id, "cancelled")
        assert running() == [other for _, other in jobs]
    assert server.post("/v1/jobs/trace/cancel").status_code == 404
    assert read(server.send(COMPLETIONS, "trace", prompt="Hi", max_tokens=1))[1]["id"] == "trace"


def test_a_full_queue_is_a_429_and_a_busy_unload_a_409(single):
    with start(single, "running"), start(single, "waiting", "queued"):
        refused = single.complete()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "queued_jobs" in refused.text
        assert single.post("/v1/models/unload", model="tiny").status_code == 409
        listed = inferry("ps", "--url", single.url, "--api-key", single.key).stdout
        assert "waiting" in listed
        pid = single.worker()["pid"]
        assert str(pid) in listed
        assert (
            single.post("/v1/models/unload", model="tiny", force=True).json()["state"] == "unloaded"
        )
        assert has_exited(pid)
    assert single.post("/v1/models/load", model="tiny").json()["state"] == "idle"


def test_a_document_is_listed_cancelled_and_counted_like_any_job(seeing):
    def ended(server):
        statistics = server.get("/v1/system")["models"][0]["statistics"]
        return [statistics[f"{ending}_jobs"] for ending in ("completed", "cancelled", "failed")]

    book = {"document": data_uri(pages.make_pdf(*[pages.prose] * 400)[0])}
    with serve("-m", seeing) as server:
        # With a profile given, a blank or damaged document makes no other job.
        blank = data_uri(pages.make_pdf(pages.blank)[0])
        assert server.post(OCR, document=blank, profile="plain").status_code == 200
        assert server.post(OCR, document=data_uri(b"%PDF-1.4"), profile="plain").status_code == 400
        assert ended(server) == [1, 0, 1]

        connection = server.send(OCR, "book", **book)
        eventually(lambda: server.job_state("book") == "reading")
        status, reply = read(server.send(OCR, "book", document=blank, profile="plain"))
        assert status == 200
        assert server.post("/v1/models/unload").status_code == 409
        assert server.post("/v1/models/unload", force=True).status_code == 200
        status, reply = read(connection)
        assert (status, reply["error"]["message"]) == (409, "the job book was cancelled")
        eventually(lambda: not server.get("/v1/jobs")["data"])
        assert ended(server)[1] >= 1
        eventually(lambda: re.search("id=book .*job=cancelled", server.log))


def test_a_client_that_reads_nothing_is_dropped(single):
    with start(single, "deaf", stream=True, logprobs=20, n=8):
        eventually(lambda: single.job_state("deaf") is None, 100)
        assert "client_seconds" in single.log
    settles(single)


def test_a_killed_worker_gives_an_error_event_and_the_next_request_works(single):
    connection = start(single, "doomed", stream=True)
    os.kill(single.worker()["pid"], signal.SIGKILL)
    status, (*chunks, last) = read(connection)
    assert status == 200
    assert chunks
    assert "SIGKILL" in last["error"]["message"]
    assert single.complete().status_code == 200


def test_an_unstreamed_job_that_fails_keeps_its_text(single):
    connection = start(single, "doomed")
    os.kill(single.worker()["pid"], signal.SIGKILL)
    status, reply = read(connection)
    assert (status, reply["error"]["code"]) == (500, "worker_crashed")
    assert reply["error"]["partial"]["usage"]["completion_tokens"] > 0


def test_a_reply_is_in_the_budget_until_it_has_been_sent(server):
    scoring = {"prompt": [[5] * 1000] * 16, "echo": True, "logprobs": 20, "max_tokens": 0}
    with server.send(COMPLETIONS, "unread", stream=True, **scoring) as connection:
        connection.recv(1)
        eventually(lambda: server.job_state("unread") is None)
        assert server.get("/v1/system")["budget"]["request_bytes"] > 16 * 1000 * 20 * 150
    settles(server)


def test_telemetry_and_the_log(server):
    def counter(name):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == f"inferry_{name}")

    before = [counter(name) for name in ("completion_tokens_total", "first_token_seconds_count")]
    reply = server.complete(prompt="a private matter", max_tokens=7, ignore_eos=True).json()
    eventually(lambda: reply["id"] in server.log)
    assert counter("completion_tokens_total") == before[0] + 7
    assert counter("first_token_seconds_count") == before[1] + 1
    assert server.log.count(reply["id"]) == 1
    assert "private" not in server.log
    worker = server.worker()
    memory = worker["memory"]
    assert memory["peak_bytes"] >= memory["resident_bytes"] > memory["weight_bytes"] > 0
    assert worker["statistics"]["decode_tokens_per_second"] > 0


def test_sigterm_stops_admission_drains_and_exits(tiny):
    with serve("-m", tiny, "--drain", 5) as server:
        short, endless = start(server, "short"), start(server, "endless", n=8)
        pid = server.worker()["pid"]
        for each in (pid, server.process.pid):  # As a service manager does.
            os.kill(each, signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.complete().status_code == 503
        assert server.post("/v1/jobs/short/cancel").status_code == read(short)[0] == 200
        status, reply = read(endless)
        assert (status, reply["error"]["code"]) == (503, "shutting_down")
        assert server.process.wait(30) == 0
        assert has_exited(pid)


@pytest.mark.parametrize("during_load", [False, True])
def test_workers_exit_when_the_server_is_killed(tiny, tmp_path, during_load):
    environment = os.environ | {"INFERRY_CACHE": str(tmp_path)}
    packing = filelock.FileLock(tmp_path / "packed" / "lock")
    with packing, serve("-m", tiny, env=environment) as server:
        if not during_load:
            packing.release()
        with server.send(COMPLETIONS, "job", **BODIES["decode"]):
            eventually(lambda: (server.worker() or {"threads": 0})["threads"])
            eventually(lambda: server.job_state("job") == ("loading" if during_load else "decode"))
            pid = server.worker()["pid"]
            server.process.kill()
            eventually(lambda: has_exited(pid))
