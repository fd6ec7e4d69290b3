"""Anthropic's Messages API as a `Protocol`, with its two routes."""

from starlette.responses import Response

from inferry.core.errors import ContextLengthError
from inferry.core.results import TokenCount
from inferry.protocols.anthropic import errors
from inferry.protocols.anthropic.bodies import FIELD_RULES, CountTokensBody, MessagesBody
from inferry.protocols.anthropic.replies import MessageStream, whole_message
from inferry.protocols.anthropic.translation import count_request, messages_request
from inferry.protocols.base import BEARER, X_API_KEY, Protocol, Route
from inferry.protocols.call import Call
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.responses import json_response, stream_response
from inferry.protocols.server_events import EVENT_STREAM

CLAUDE_PREFIX = "claude-"


async def messages(call: Call) -> Response:
    """Answers a conversation, as Anthropic's Messages API does."""
    body = await call.read(MessagesBody)
    ignored: list[str] = []
    request = await call.compute(lambda: messages_request(body, ignored))
    call.ignore(ignored)
    try:
        job = await call.submit(_model_for(call, body.model), request, "msg")
        if body.thinking and body.thinking.type != "disabled":
            await call.ignore_unless_model_thinks(job, "thinking")
        if body.output_config.effort:
            await call.ignore_unless_model_thinks(job, "output_config.effort")
        if body.stream:
            return await stream_response(call, job, MessageStream(body, job))
        await call.wait(job)
    except ContextLengthError as error:
        raise errors.in_anthropics_words(error) from None
    return await call.compute(
        lambda: json_response(whole_message(body, job)), call.reservation.size
    )


async def count_tokens(call: Call) -> Response:
    """Counts the tokens of a prompt with its tools and images. It need not fit the context."""
    body = await call.read(CountTokensBody)
    ignored: list[str] = []
    request = await call.compute(lambda: count_request(body, ignored))
    call.ignore(ignored)
    counted = await call.ask(_model_for(call, body.model), request, TokenCount)
    return json_response({"input_tokens": counted.count})


def _model_for(call: Call, name: str | None) -> str | None:
    """One of Claude's names is the same as none, unless a model is served under it.

    Clients ask for these by default, and Claude Code for several in one session. Any other name
    that is not served is likelier a mistake, and is refused.
    """
    if name and name.startswith(CLAUDE_PREFIX) and not call.catalog.serves(name):
        call.ignore(["model"])
        return None
    return name


class Anthropic(Protocol):
    """Anthropic's Messages API. docs/anthropic.md describes it."""

    path_prefixes = ("/v1/messages",)
    routes = (
        Route(
            "POST",
            "/v1/messages",
            messages,
            MessagesBody,
            produces=("application/json", EVENT_STREAM),
        ),
        Route("POST", "/v1/messages/count_tokens", count_tokens, CountTokensBody),
    )
    key_headers = (X_API_KEY, BEARER)
    field_rules = FIELD_RULES

    def error_body(self, error: ErrorDetails) -> Json:
        return errors.error_body(error)

    def error_schema(self) -> Json:
        return errors.ERROR_SCHEMA
