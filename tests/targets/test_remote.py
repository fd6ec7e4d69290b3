"""Rows for a server that fails on purpose. The batch client's tests cover vision requests."""

import asyncio
import base64
import json

import pytest

from inferry import InferryError
from inferry.targets.pacing import Pacing
from inferry.targets.records import Row
from inferry.targets.remote import RemoteTarget
from tests.support import noise, saved
from tests.support.scripted import ScriptedServer, in_turn

IMAGE = {"url": "data:image/png;base64," + base64.b64encode(saved(noise(4, 4))).decode()}
MESSAGE = {"content": [{"image_url": IMAGE}, {"text": "Hi"}]}
ROW = Row("/v1/chat/completions", json.dumps({"model": "alias", "messages": [MESSAGE]}).encode())


def fine(handler):
    handler.reply(200, {"id": "reply-1"})


def failing(status, **headers):
    return lambda handler: handler.fail(status, **headers)


def hangs_up(handler):
    pass


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each back-off, none of which is waited."""
    seconds, sleep = [], asyncio.sleep

    def note(delay):
        if delay:
            seconds.append(delay)
        return sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return seconds


def answer(script, timeout=600):
    async def work():
        target = RemoteTarget(server.url, None, {"alias": "served"}, Pacing(4, timeout))
        async with target.connect():
            return await target.answer(ROW)

    with ScriptedServer(script) as server:
        return asyncio.run(work()), server.asked


def test_a_server_that_is_busy_or_gone_costs_the_row_no_try(waits):
    steps = [failing(429, Retry_After=7), hangs_up, *[failing(503)] * 22, failing(500), fine]
    reply, asked = answer(in_turn(*steps))
    assert (reply.status, reply.request_id, reply.code) == (200, "reply-1", None)
    assert {each.body["model"] for each in asked} == {"served"}
    assert waits == [7, 1, 2, 4, 8, *[10] * 20]


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (404, 1), (408, 10), (500, 10)])
def test_a_row_keeps_the_servers_error_after_its_tries(waits, status, tries):
    """Alone, its first seven failures fill the half minute that an outage is given."""
    reply, asked = answer(failing(status))
    assert (reply.status, reply.message, len(asked)) == (status, f"scripted {status}", tries)
    assert json.loads(reply.body)["error"]["code"] == "scripted"


@pytest.mark.parametrize(("status", "failures"), [(500, 7), (502, 30), (504, 30)])
def test_rows_outlast_an_outage_and_the_user_is_told(waits, caplog, status, failures):
    reply, _ = answer(in_turn(*[failing(status)] * failures, fine))
    assert (reply.status, len(waits), max(waits)) == (200, failures, 10)
    assert f"HTTP {status}: scripted {status}; trying again in 0.5 s" in caplog.text


@pytest.mark.parametrize(("status", "tries"), [(500, 4), (502, 11)])
def test_a_row_that_fails_while_others_pass_is_to_blame(monkeypatch, status, tries):
    good = Row(ROW.url, ROW.body.replace(b"Hi", b"Good"))
    sleep = asyncio.sleep

    async def work():
        target = RemoteTarget(server.url, None, {}, Pacing(4, 600))
        monkeypatch.setattr(asyncio, "sleep", lambda s: target.answer(good) if s else sleep(0))
        async with target.connect():
            return await target.answer(ROW)

    def script(handler):
        fine(handler) if handler.asked.prompt == "Good" else handler.fail(status)

    with ScriptedServer(script) as server:
        assert asyncio.run(work()).status == status
    assert [each.prompt for each in server.asked].count("Hi") == tries


def listing(*entries):
    return lambda handler: handler.reply(200, {"data": entries})


def fingerprints(names, files):
    with ScriptedServer(files=files) as server:
        return asyncio.run(RemoteTarget(server.url, None, {}, Pacing(4, 600)).fingerprints(names))


def test_each_kind_of_server_is_asked_for_its_weights(waits):
    ours = {"id": "a", "owned_by": "inferry", "fingerprint": None}
    files = {
        "/v1/models": in_turn(failing(502), listing(ours)),
        "/v1/models?fingerprints=true": listing(ours | {"fingerprint": "f"}),
    }
    assert fingerprints(["a", "b", None], files) == ['served: ["f"]', None, 'served: ["f"]']
    for entry, expected in [
        ({"owned_by": "vllm", "root": "/m"}, 'served: ["/m"]'),
        ({"owned_by": "llamacpp", "meta": {"n_params": 1, "size": 2}}, "served: [[1, 2]]"),
        ({"owned_by": "openai"}, None),
    ]:
        assert fingerprints(["a"], {"/v1/models": listing(entry | {"id": "a"})}) == [expected]
    assert fingerprints(["a"], {"/v1/models": failing(404)}) == [None]


def test_a_reply_that_is_no_json_is_tried_again(waits):
    reply, asked = answer(lambda handler: handler.reply(200, b"<html>"))
    assert (reply.status, reply.code, len(asked)) == (502, "broken_reply", 10)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (failing(401), "refuses us: scripted 401"),
        (hangs_up, "cannot reach"),
        (failing(502), "goes on answering HTTP 502"),
        (lambda handler: handler.stall(), "does not answer; after 0.5 s without progress"),
    ],
)
def test_what_would_befall_every_row_stops_the_run(script, cause):
    with pytest.raises(InferryError, match=cause):
        answer(script, timeout=0.5)
