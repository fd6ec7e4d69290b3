"""Anthropic's and Ollama's own packages, unchanged, against a real server on loopback."""

import asyncio

import anthropic
import ollama
import pydantic
import pytest

from tests.support import HELLO, PROSE, encoders, eventually
from tests.support.scripted_model import NAME, call, serve_scripted, think

KEY = "secret"
QUESTION = {"role": "user", "content": "What is the weather in Köln?"}
SCRIPT = (think("I should look.") + call("weather", city="Köln"), "It rains in Köln.")
both_ways = pytest.mark.parametrize("stream", [False, True])


def weather(city: str) -> str:
    """The weather in a city.

    Args:
        city: Its name
    """
    return f"Rain over {city}"


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    embedder = encoders.save(tmp_path_factory.mktemp("embedder"))
    folder = tmp_path_factory.mktemp("scripted")
    with serve_scripted(folder, "-m", f"vectors={embedder}", key=KEY) as running:
        yield running


@pytest.fixture
def model(scripted):
    scripted[1].will_say(*SCRIPT)
    return scripted[1]


def connect_anthropic(server, key=KEY):
    """The SDK checks each reply against its own types, and no proxy is consulted."""
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=key,
        max_retries=0,
        timeout=120,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture
def claude(scripted):
    with connect_anthropic(scripted[0]) as client:
        yield client


def ollama_settings(server, key=KEY):
    return {"host": server.url, "headers": {"Authorization": f"Bearer {key}"}, "trust_env": False}


@pytest.fixture
def llama(scripted):
    with ollama.Client(**ollama_settings(scripted[0])) as client:
        yield client


def as_claude_code(messages, stamp):
    """The fields that Claude Code sends for a model that it does not know."""
    cached = {"cache_control": {"type": "ephemeral"}}
    header = f"x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={stamp};"
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    return {
        "model": "claude-opus-4-6",
        "system": [
            {"type": "text", "text": header},
            {"type": "text", "text": "You are a coding agent.", **cached},
            {"type": "text", "text": PROSE[:8000], **cached},
        ],
        "messages": messages,
        "tools": [{"name": "weather", "description": "The weather.", "input_schema": schema}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
    }


@both_ways
def test_claude_codes_round_trip(claude, model, stream):
    def ask(fields):
        fields = fields | {"max_tokens": 128000, "metadata": {"user_id": "someone"}}
        if not stream:
            return claude.beta.messages.create(**fields)
        with claude.beta.messages.stream(**fields) as events:
            return events.get_final_message()

    reminder = {"role": "system", "content": "Today is a Tuesday."}
    history = [QUESTION, reminder]
    first = ask(as_claude_code(history, "00000"))
    thinking, use = first.content
    assert (first.stop_reason, thinking.thinking.strip()) == ("tool_use", "I should look.")
    assert (use.name, use.input) == ("weather", {"city": "Köln"})

    result = {"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
        reminder,
    ]
    fields = as_claude_code(history, "fffff")
    second = ask(fields)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "It rains in Köln.")
    before, after = model.prompts
    assert "Rain over Köln" in after.text
    assert after.text.startswith(before.text)
    usage = second.usage
    assert usage.cache_read_input_tokens >= len(before.tokens) - 32
    size = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert size == len(after.tokens) == claude.beta.messages.count_tokens(**fields).input_tokens


@both_ways
def test_anthropics_tool_runner(claude, model, stream):
    runner = claude.beta.messages.tool_runner(
        model=NAME,
        max_tokens=500,
        messages=[QUESTION],
        tools=[anthropic.beta_tool(weather)],
        stream=stream,
    )
    assert runner.until_done().content[0].text == "It rains in Köln."
    assert "I should look." in model.prompts[1].text
    assert "Rain over Köln" in model.prompts[1].text


def test_anthropics_list_of_models(claude):
    assert [each.display_name for each in claude.models.list()] == [NAME, "vectors"]
    assert claude.models.retrieve(NAME).max_input_tokens == 65536


def test_anthropics_structured_output(claude, model):
    model.will_say('{"city": "Köln", "degrees": 9}')
    message = claude.messages.parse(
        model=NAME, max_tokens=100, messages=[QUESTION], output_format=Forecast
    )
    assert message.parsed_output == Forecast(city="Köln", degrees=9)


def test_anthropics_errors(scripted, claude):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="absent", max_tokens=1, messages=HELLO)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 65535"):
        claude.messages.create(model=NAME, max_tokens=1, messages=[QUESTION | {"content": PROSE}])
    with (
        connect_anthropic(scripted[0], "wrong") as client,
        pytest.raises(anthropic.AuthenticationError),
    ):
        client.messages.create(model=NAME, max_tokens=1, messages=HELLO)


@both_ways
def test_ollamas_round_trip(llama, model, stream):
    def ask(messages):
        fields = {"tools": [weather], "think": True, "options": {"num_ctx": 8192, "seed": -1}}
        reply = llama.chat(f"{NAME}:latest", messages, stream=stream, keep_alive="5m", **fields)
        parts = list(reply) if stream else [reply]
        assert (parts[-1].done, parts[-1].done_reason) == (True, "stop")
        return ollama.Message(
            role="assistant",
            content="".join(part.message.content for part in parts),
            thinking="".join(part.message.thinking or "" for part in parts),
            tool_calls=[each for part in parts for each in part.message.tool_calls or []],
        )

    first = ask([QUESTION])
    (used,) = first.tool_calls
    assert (used.function.name, first.thinking.strip()) == ("weather", "I should look.")
    result = {"role": "tool", "tool_name": "weather", "content": weather(**used.function.arguments)}
    assert ask([QUESTION, first, result]).content == "It rains in Köln."
    assert "I should look." in model.prompts[1].text
    assert "Rain over Köln" in model.prompts[1].text


def test_ollamas_generate(scripted, llama, model):
    model.will_say('{"city": "Köln", "degrees": 9}', "a + b")
    reply = llama.generate(NAME, "Forecast?", format=Forecast.model_json_schema(), logprobs=True)
    assert Forecast.model_validate_json(reply.response) == Forecast(city="Köln", degrees=9)
    assert len(reply.logprobs) == reply.eval_count

    async def fill_in():
        async with ollama.AsyncClient(**ollama_settings(scripted[0])) as client:
            parts = await client.generate(NAME, "return ", suffix="\n", stream=True)
            return "".join([part.response async for part in parts])

    assert asyncio.run(fill_in()) == "a + b"


def test_ollamas_models_and_embeddings(llama):
    assert [each.model for each in llama.list().models] == ["scripted:latest", "vectors:latest"]
    shown = llama.show(NAME)
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo["llama.context_length"] == 65536
    assert (shown.details.family, shown.details.quantization_level) == ("llama", "q8")

    first, second = llama.embed("vectors", ["One", "Two"]).embeddings
    assert sum(value * value for value in first) == pytest.approx(1)
    assert first != second
    assert len(llama.embeddings("vectors", "One").embedding) == len(first)

    def loaded():
        return [each.model for each in llama.ps().models]

    assert llama.generate(NAME).done_reason == "load"
    assert "scripted:latest" in loaded()
    assert llama.generate(NAME, keep_alive=0).done_reason == "unload"
    eventually(lambda: "scripted:latest" not in loaded())


def test_ollamas_errors(scripted, llama):
    with pytest.raises(ollama.ResponseError, match="is not served here") as caught:
        list(llama.chat("absent", HELLO, stream=True))
    assert caught.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="inferry pull"):
        llama.pull("absent")
    with pytest.raises(ollama.ResponseError, match="inferry rm"):
        llama.delete(NAME)
    with (
        ollama.Client(**ollama_settings(scripted[0], "wrong")) as client,
        pytest.raises(ollama.ResponseError, match="API key"),
    ):
        client.list()
