"""A made-up protocol, and a command that serves it: `python lines_protocol.py serve ...`.

Its key header, error shape and framing all differ from OpenAI's. docs/adding-a-protocol.md shows
this code, and a test checks that the two agree.
"""

import msgspec

from inferry.core.chat import Message
from inferry.core.requests import ChatPrompt, GenerateRequest
from inferry.core.sampling import Sampling
from inferry.protocols.base import KeyHeader, Protocol, Route, StreamWriter
from inferry.protocols.call import Call
from inferry.protocols.fields import Body, FieldRules, Json
from inferry.protocols.responses import json_response, stream_response


class AskBody(Body):
    question: str
    model: str | None = None
    options: Json = msgspec.field(default_factory=dict)
    stream: bool = True


async def ask(call: Call):
    """Answers one question."""
    body = await call.read(AskBody)
    prompt = ChatPrompt([Message("user", body.question)])
    request = GenerateRequest(prompts=[prompt], sampling=Sampling.of(body.options))
    job = await call.submit(body.model, request, "ask")
    if body.stream:
        return await stream_response(call, job, LineWriter(job))
    await call.wait(job)
    return json_response({"answer": job.generation.text})


def line(**fields):
    return msgspec.json.encode(fields) + b"\n"


class LineWriter(StreamWriter):
    media_type = "application/x-ndjson"
    keep_alive_seconds = 1

    def __init__(self, job):
        self.job = job

    def opening(self):
        return line(id=self.job.id)

    def write(self, update):
        return line(text=update.text) if update.text else b""

    def keep_alive(self):
        return line(ping=True)

    def ending(self, error):
        if error:
            return line(problem=error.code, why=error.message)
        return line(tokens=self.job.output.completion_tokens)


MEDIA_TYPES = ("application/json", LineWriter.media_type)


class Lines(Protocol):
    path_prefixes = ("/lines",)
    routes = (Route("POST", "/lines/ask", ask, AskBody, produces=MEDIA_TYPES),)
    key_headers = (KeyHeader("X-Lines-Key"),)
    field_rules = FieldRules(harmless={"tag"}, fixed_values={"voice": "none"})

    def error_body(self, error):
        return {"problem": error.code, "why": error.message}

    def error_schema(self):
        return {"type": "object", "required": ["problem", "why"]}


if __name__ == "__main__":
    from inferry.cli.main import main
    from inferry.protocols import registry

    registry.PROTOCOLS.append(Lines())
    main()
