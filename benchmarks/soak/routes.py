"""How each protocol is asked for a case, and how its replies are read.

A reply is read as a list of JSON objects: a stream's events, or the one body.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.soak.cases import REPEATED_TOKENS, Case

Json = dict[str, Any]


class Reply(NamedTuple):
    text: str
    endings: int  # The events that close it. There must be one, or else one error.
    errors: list[Json]


class Route(NamedTuple):
    path: str
    can_ask: Callable[[Case], bool]
    body: Callable[[Case], Json]
    read: Callable[[list[Json]], Reply]


def events_in(data: bytes) -> list[Json]:
    """Server-sent events and JSON lines both have an object on each line that matters."""
    lines = (line.removeprefix(b"data: ") for line in data.split(b"\n"))
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def _common(case: Case) -> Json:
    return {"model": case.model, "messages": [{"role": "user", "content": case.prompt}]}


def _sampling(case: Case) -> Json:
    return {"temperature": 0} if case.seed is None else {"temperature": 1, "seed": case.seed}


def _errors(events: list[Json]) -> list[Json]:
    return [event for event in events if event.get("error")]


def _has_no_extension(case: Case) -> bool:
    return not (case.regex or case.repeats)


def _is_plain(case: Case) -> bool:
    return _has_no_extension(case) and case.seed is None


def _chat_body(case: Case) -> Json:
    body = _common(case) | _sampling(case) | {"max_tokens": case.max_tokens}
    if case.regex:
        body["guided_regex"] = case.regex
    if case.repeats:
        body["logit_bias"] = dict.fromkeys(map(str, REPEATED_TOKENS), 100)
    return body


def _read_chat(events: list[Json]) -> Reply:
    choices = [choice for event in events for choice in event.get("choices", [])]
    first = [choice for choice in choices if choice["index"] == 0]
    messages = [choice.get("message") or choice["delta"] for choice in first]
    text = "".join(message.get("content") or "" for message in messages)
    finishes = [choice["index"] for choice in choices if choice["finish_reason"]]
    counts = {finishes.count(choice["index"]) for choice in choices}
    errors = _errors(events)
    if errors:  # Some choices may have finished before it.
        return Reply(text, max(counts, default=0) // 2, errors)
    return Reply(text, next(iter(counts - {1}), len(counts)), errors)


def _responses_body(case: Case) -> Json:
    body = {"model": case.model, "input": case.prompt, "max_output_tokens": case.max_tokens}
    return body | _sampling(case) | {"store": case.max_tokens % 4 == 0}


def _read_responses(events: list[Json]) -> Reply:
    # An `error` event ends nothing: `response.failed` must follow it.
    responses = [event.get("response", event) for event in events if event.get("type") != "error"]
    ended = [each for each in responses if each.get("status") in ("completed", "incomplete")]
    text = "".join(
        part["text"] for each in ended for item in each["output"] for part in item["content"]
    )
    deltas = [event["delta"] for event in events if "output_text.delta" in event.get("type", "")]
    return Reply("".join(deltas) if deltas else text, len(ended), _errors(responses))


def _anthropic_body(case: Case) -> Json:
    return _common(case) | _sampling(case) | {"max_tokens": case.max_tokens}


def _read_anthropic(events: list[Json]) -> Reply:
    blocks = [block for event in events for block in event.get("content", [])]
    deltas = [event["delta"] for event in events if "delta" in event]
    text = "".join(each.get("text", "") for each in blocks + deltas)
    endings = [event for event in events if event["type"] in ("message", "message_stop")]
    return Reply(text, len(endings), _errors(events))


def _ollama_body(case: Case) -> Json:
    return _common(case) | {"options": _sampling(case) | {"num_predict": case.max_tokens}}


def _read_ollama(events: list[Json]) -> Reply:
    text = "".join(event["message"]["content"] for event in events if "message" in event)
    return Reply(text, len([event for event in events if event.get("done")]), _errors(events))


ROUTES = {
    "chat": Route("/v1/chat/completions", lambda _: True, _chat_body, _read_chat),
    "responses": Route("/v1/responses", _is_plain, _responses_body, _read_responses),
    "anthropic": Route("/v1/messages", _is_plain, _anthropic_body, _read_anthropic),
    "ollama": Route("/api/chat", _has_no_extension, _ollama_body, _read_ollama),
}
