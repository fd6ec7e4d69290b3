"""One way to ask each protocol, for the tests that are the same on both."""

import json

from tests.server.protocols.wire import (
    MESSAGES,
    anthropic_tool,
    ask_anthropic,
    ask_ollama,
    function_tool,
    named_events,
)
from tests.support import HELLO


class AnthropicAsker:
    path = MESSAGES

    def body(self, messages=HELLO, schema=None, tools=(), stop=None, max_tokens=500):
        return {
            "messages": messages,
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "tools": list(map(anthropic_tool, tools)),
            "stop_sequences": stop,
            "max_tokens": max_tokens,
        }

    def ask(self, server, *, stream=False, **asked):
        """The reply's text, the arguments of its finished calls, and whether it was cut."""
        message = ask_anthropic(server, stream=stream, **self.body(**asked))
        text = "".join(block.get("text", "") for block in message["content"])
        arguments = [block["input"] for block in message["content"] if block.get("input")]
        return text, arguments, message["stop_reason"] == "max_tokens"

    def error(self, body):
        assert (body.keys(), body["type"]) == ({"type", "error"}, "error")
        return body["error"]["message"]

    def events(self, text):
        return named_events(text)


class OllamaAsker:
    path = "/api/chat"

    def body(self, messages=HELLO, schema=None, tools=(), stop=None, max_tokens=500):
        return {
            "messages": messages,
            "format": schema,
            "tools": list(map(function_tool, tools)),
            "options": {"stop": stop, "num_predict": max_tokens},
        }

    def ask(self, server, *, stream=False, **asked):
        reply = ask_ollama(server, stream=stream, **self.body(**asked))
        calls = reply["message"].get("tool_calls", [])
        arguments = [each["function"]["arguments"] for each in calls]
        return reply["message"]["content"], arguments, reply["done_reason"] == "length"

    def error(self, body):
        assert body.keys() == {"error"}
        assert isinstance(body["error"], str)
        return body["error"]

    def events(self, text):
        return [json.loads(line) for line in text.removesuffix("\n").split("\n")]
