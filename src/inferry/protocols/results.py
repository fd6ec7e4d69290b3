"""The pieces of a reply that several protocols spell alike."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from starlette.responses import Response

from inferry.core.generation import Alternative, Choice, TokenLogprob
from inferry.core.results import PipelineResult
from inferry.protocols.call import Call
from inferry.protocols.fields import Json
from inferry.protocols.responses import json_response
from inferry.service.job_state import JobState

JSON_BYTES_PER_BYTE = 14  # A float32 becomes a Python float, and then its digits.


class ParsedCall(NamedTuple):
    """A call for a protocol that gives its arguments as an object."""

    id: str
    name: str
    arguments: Json


def parsed_calls(choice: Choice) -> list[ParsedCall]:
    """The calls that the model finished. One that was cut short has no object to give."""
    no_arguments = "{}" if choice.finish_reason == "tool_calls" else ""
    calls = []
    for call in choice.tool_calls:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(call.arguments or no_arguments, type=Json)
            calls.append(ParsedCall(call.id, call.name, arguments))
    return calls


def timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat().replace("+00:00", "Z")


def encoded(value: object) -> msgspec.Raw:
    """The value as JSON, in which a long reply's log probabilities take far less memory."""
    return msgspec.Raw(msgspec.json.encode(value))


def spell_token(data: bytes) -> str:
    """A token's text. One that holds part of a character is spelled by its bytes, as at OpenAI."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def describe_logprob(entry: TokenLogprob) -> msgspec.Raw:
    def describe(each: TokenLogprob | Alternative) -> Json:
        token = spell_token(each.bytes)
        return {"token": token, "logprob": each.logprob, "bytes": list(each.bytes)}

    return encoded(describe(entry) | {"top_logprobs": list(map(describe, entry.top))})


async def pipeline_response(
    call: Call, job: JobState, write: Callable[[PipelineResult], Json]
) -> Response:
    """Waits for an encoder's result, and counts its reply in the budget before writing it."""
    await call.wait(job)
    result = job.answer_as(PipelineResult)
    vector_bytes = sum(map(len, result.outputs)) if result.dimensions else 0
    call.reserve_reply(JSON_BYTES_PER_BYTE * vector_bytes)
    return await call.compute(lambda: json_response(write(result)), vector_bytes + result.tokens)
