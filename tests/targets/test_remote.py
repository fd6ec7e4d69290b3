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


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (404, 1), (408, 3), (502, 3)])
def test_a_row_keeps_the_servers_error_after_its_tries(waits, status, tries):
    reply, asked = answer(failing(status))
    assert (reply.status, reply.message, len(asked)) == (status, f"scripted {status}", tries)
    assert json.loads(reply.body)["error"]["code"] == "scripted"


def test_a_reply_that_is_no_json_is_tried_again(waits):
    reply, asked = answer(lambda handler: handler.reply(200, b"<html>"))
    assert (reply.status, reply.code, len(asked)) == (502, "broken_reply", 3)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (failing(401), "refuses us: scripted 401"),
        (hangs_up, "cannot reach"),
        (lambda handler: handler.stall(), "does not answer; after 0.5 s without progress"),
    ],
)
def test_what_would_befall_every_row_stops_the_run(script, cause):
    with pytest.raises(InferryError, match=cause):
        answer(script, timeout=0.5)
