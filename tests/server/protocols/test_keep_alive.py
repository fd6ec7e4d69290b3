"""A stream is never silent for long, even where its updates write nothing."""

import asyncio
import json

import pytest

from inferry.core.events import ToolCallDelta, Update
from inferry.core.reports import Accepted
from inferry.core.requests import GenerateRequest, TextPrompt
from inferry.protocols.anthropic.bodies import MessagesBody, ThinkingConfig
from inferry.protocols.anthropic.replies import MessageStream
from inferry.protocols.ollama.replies import ChatShape, LineStream
from inferry.protocols.responses import _write_stream
from inferry.service.budget import Budget, Reservation
from inferry.service.job_state import JobState
from tests.server.protocols.wire import named_events


def new_job():
    reservation = Reservation(Budget(2**30, lambda _: None))
    job = JobState("a", "m", GenerateRequest(prompts=[TextPrompt("Hi")]), reservation)
    job.output.add(Accepted(5))
    return job


def pieces_while_reporting(job, writer, update, count):
    """The first pieces of a stream, during which the job reports this update again and again."""
    writer.keep_alive_seconds = 0.02

    async def read():
        pieces = []
        async for piece in _write_stream(None, job, writer):
            if piece:
                pieces.append(piece.decode())
            if len(pieces) == count:
                return pieces
            if update:
                job.output.add(update)
        return None

    return asyncio.run(asyncio.wait_for(read(), 30))


@pytest.mark.parametrize("update", [None, Update(reasoning="a")], ids=["prefill", "hidden"])
def test_anthropics_pings(update):
    job = new_job()
    body = MessagesBody(messages=[], thinking=ThinkingConfig("adaptive", "omitted"))
    events = named_events("".join(pieces_while_reporting(job, MessageStream(body, job), update, 4)))
    assert events[0]["message"]["usage"]["input_tokens"] == 5
    assert events[-2:] == [{"type": "ping"}] * 2


@pytest.mark.parametrize("update", [None, Update(tool_calls=[ToolCallDelta(0, "a")])])
def test_ollamas_are_empty_messages(update):
    job = new_job()
    for piece in pieces_while_reporting(job, LineStream(ChatShape("m"), job), update, 2):
        line = json.loads(piece)
        assert (line["done"], line["message"]) == (False, {"role": "assistant", "content": ""})
