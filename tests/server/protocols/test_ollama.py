"""Ollama's API."""

import base64
import math
import time
from datetime import datetime

import numpy as np
import pytest

from inferry.core.errors import InvalidRequestError
from inferry.protocols.ollama.bodies import OllamaChatBody, OllamaMessage, OllamaOptions
from inferry.protocols.ollama.durations import read_keep_alive
from inferry.protocols.ollama.translation import chat_request
from tests.server.protocols.wire import IGNORED, WEATHER, ask_ollama, function_tool, user
from tests.support import HELLO, PROSE, encoders, eventually, image_part, noise, saved, twins
from tests.support.scripted_model import call, think

both_ways = pytest.mark.parametrize("stream", [False, True])


def running(server):
    return {entry["name"]: entry for entry in server.get("/api/ps")["models"]}


@both_ways
def test_a_chat_with_thinking_and_calls(server, model, stream):
    calls = call("weather", city="Köln") + "\n" + call("weather", city="Bonn")
    model.will_say(think("Two cities.") + "Let me look.\n" + calls)
    tools = [function_tool(WEATHER)]
    reply = ask_ollama(server, model="scripted:latest", messages=HELLO, tools=tools, stream=stream)
    message = reply["message"]
    assert (message["role"], message["thinking"].strip()) == ("assistant", "Two cities.")
    assert message["content"].strip() == "Let me look."
    assert [each["function"] for each in message["tool_calls"]] == [
        {"index": 0, "name": "weather", "arguments": {"city": "Köln"}},
        {"index": 1, "name": "weather", "arguments": {"city": "Bonn"}},
    ]
    assert (reply["model"], reply["done"], reply["done_reason"]) == (
        "scripted:latest",
        True,
        "stop",
    )
    assert reply["prompt_eval_count"] == len(model.prompts[0].tokens)
    assert abs(datetime.fromisoformat(reply["created_at"]).timestamp() - time.time()) < 600
    phases = [reply[f"{phase}_duration"] for phase in ("load", "prompt_eval", "eval")]
    assert all(type(each) is int and each > 0 for each in phases)
    assert sum(phases) == pytest.approx(reply["total_duration"], abs=3)


@both_ways
def test_generate_gives_log_probabilities_and_stops_at_its_limit(server, model, stream):
    model.will_say(PROSE[:200])
    fields = {"logprobs": True, "top_logprobs": 2, "options": {"num_predict": 5}}
    reply = ask_ollama(server, "generate", prompt="Hi", stream=stream, **fields)
    assert (reply["done_reason"], reply["eval_count"]) == ("length", 5)
    assert "".join(entry["token"] for entry in reply["logprobs"]) == reply["response"]
    assert [len(entry["top_logprobs"]) for entry in reply["logprobs"]] == [2] * 5


def test_generate_makes_each_kind_of_prompt(server, model):
    ask_ollama(server, "generate", prompt="Hi", system="Be brief.", think=False)
    ask_ollama(
        server, messages=[{"role": "System", "content": "Be brief."}, user("Hi")], think=False
    )
    ask_ollama(server, "generate", prompt="<|start|>Hi", raw=True)
    ask_ollama(server, "generate", prompt="<|start|>Hi", template="{{ .Prompt }}")
    server.complete(prompt="<|start|>Hi")
    ask_ollama(server, "generate", prompt="def f(", suffix="): pass")
    ask_ollama(server, "generate", prompt="Hi", think="high")
    templated, chat, raw, untemplated, completion, infill, effort = model.prompts
    assert templated == chat
    assert chat.text.endswith("</think>\n\n")
    assert raw == untemplated == completion
    assert infill.text.endswith("<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>")
    assert "Effort: high" in effort.text


def test_images_are_seen_as_in_a_chat(server, model):
    data = saved(noise(40, 40))
    images = [base64.b64encode(data).decode()]
    common = {"model": "seeing", "options": {"num_predict": 1}}
    ask_ollama(server, messages=[user("What?") | {"images": images}], **common)
    ask_ollama(server, "generate", prompt="What?", images=images, **common)
    chat = [user([image_part(data), {"type": "text", "text": "What?"}])]
    server.post("/v1/chat/completions", model="seeing", messages=chat, max_tokens=1)
    assert model.prompts[0] == model.prompts[1] == model.prompts[2]


def test_json_mode_overrules_the_model(server, model):
    model.will_say('[{"a": 1}]')
    reply = ask_ollama(
        server, messages=HELLO, format="json", think=False, options={"num_predict": 3}
    )
    assert reply["message"]["content"].lstrip().startswith("{")


def test_the_options_of_loading_are_accepted_and_named(server, model):
    options = {"num_ctx": 2048, "num_gpu": 99, "temperature": 0, "stop": ["!"], "top_k": None}
    response = server.post("/api/chat", messages=HELLO, options=options, format="", stream=False)
    assert response.json()["message"]["content"] == "Hello"
    assert response.headers[IGNORED] == "options.num_ctx, options.num_gpu"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_predict": 0}, {"max_tokens": -1}),
        ({"num_predict": -2, "min_p": 0.1}, {"max_tokens": -1, "min_p": 0.1}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "repetition_context_size": 64}),
        ({"repeat_last_n": -1}, {"repetition_context_size": 2**31 - 1}),
    ],
)
def test_options_have_ollamas_meanings(options, expected):
    body = OllamaChatBody(messages=[OllamaMessage("user")], options=OllamaOptions(**options))
    assert chat_request(body).sampling.given() == expected


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(None, None), ("", None), (0, 0), ("0", 0), ("0s", 0), (90, 90), ("90", 90)],
        *[("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("500ms", 0.5), ("1m1ms", 60.001)],
        *[(-1, math.inf), ("-1", math.inf), ("-1m", math.inf)],
    ],
)
def test_durations(given, seconds):
    assert read_keep_alive(given) == seconds


@pytest.mark.parametrize("given", ["5 minutes", "1d", "m", "nan", "1" * 100000])
def test_a_bad_duration_is_refused(given):
    with pytest.raises(InvalidRequestError, match="keep_alive must be"):
        read_keep_alive(given)


def test_an_empty_request_loads_and_unloads(server):
    loaded = server.post("/api/generate", model="short", keep_alive="1h").json()
    assert (loaded["response"], loaded["done"], loaded["done_reason"]) == ("", True, "load")
    entry = running(server)["short:latest"]
    left = datetime.fromisoformat(entry["expires_at"]).timestamp() - time.time()
    assert 3000 < left <= 3600
    assert (entry["context_length"], entry["size_vram"]) == (128, 0)
    assert entry["size"] > 0

    ask_ollama(server, model="short", messages=HELLO, keep_alive=-1)
    assert running(server)["short:latest"]["expires_at"] == "2200-01-01T00:00:00Z"

    unloaded = server.post("/api/chat", model="short:latest", messages=[], keep_alive=0).json()
    assert (unloaded["message"]["content"], unloaded["done_reason"]) == ("", "unload")
    eventually(lambda: "short:latest" not in running(server))


def test_embeddings_are_the_models_own(server, embedder):
    texts = ["The Rhine is a river.", "Bonn lies on it."]
    model = encoders.load(embedder)
    tokenizer = twins.reference_tokenizer(embedder)
    states = [model(**tokenizer(text, return_tensors="pt"))[0][0].detach() for text in texts]
    means = np.array([each.mean(0).numpy() for each in states])

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    reply = server.post("/api/embed", model="my vectors:latest", input=texts).json()
    np.testing.assert_allclose(reply["embeddings"], unit(means), atol=2e-3)
    assert reply["prompt_eval_count"] == sum(map(len, states))
    shorter = server.post("/api/embed", input=texts[0], dimensions=8).json()
    np.testing.assert_allclose(shorter["embeddings"], unit(means[:1, :8]), atol=2e-3)
    older = server.post("/api/embeddings", prompt=texts[0]).json()
    np.testing.assert_allclose(older["embedding"], means[0], atol=2e-2)
    assert server.post("/api/embed", input=[]).json() == {"model": "my vectors", "embeddings": []}

    assert server.post("/api/embed", input=PROSE[:5000]).json()["prompt_eval_count"] == 128
    assert server.post("/api/embed", input=PROSE[:5000], truncate=False).status_code == 400


def test_every_listed_model_can_be_shown_and_found_over_v1(server):
    listed = server.get("/api/tags")["models"]
    capabilities = {}
    for entry in listed:
        shown = server.post("/api/show", model=entry["model"]).json()
        assert shown["details"] == entry["details"]
        capabilities[entry["name"]] = shown["capabilities"]
        context = shown["model_info"][
            f"{shown['model_info']['general.architecture']}.context_length"
        ]
        assert context == server.get(f"/v1/models/{entry['model']}")["max_model_len"]
        assert len(entry["digest"]) == 64
    assert capabilities["scripted:latest"] == ["completion", "tools", "thinking", "insert"]
    assert capabilities["seeing:latest"] == ["completion", "tools", "vision"]
    assert capabilities["my vectors:latest"] == ["embedding"]
    assert tuple(map(int, server.get("/api/version")["version"].split("."))) >= (0, 6, 4)


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("chat", {"messages": [{"role": "robot"}]}, "messages[0].role must be one of"),
        ("chat", {"messages": [user("a") | {"images": ["?"]}]}, "images[0] is not valid base64"),
        ("chat", {"messages": HELLO, "options": {"repeat_penalty": -1}}, "options.repeat_penalty"),
        ("chat", {"messages": HELLO, "format": "xml"}, "format"),
        ("chat", {"model": "short", "messages": [user(PROSE[:3000])]}, "context length is 128"),
        ("generate", {"prompt": "a", "context": [1]}, "context is not supported"),
        ("generate", {"prompt": "a", "template": "{{ .System }}"}, "template is not supported"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, "system with raw"),
        ("generate", {"prompt": "a", "suffix": "b", "model": "short"}, "fill"),
        ("embed", {"input": "a", "dimensions": -1}, "dimensions"),
        ("pull", {"model": "llama3"}, "`inferry pull`"),
        ("create", {"model": "mine"}, "`inferry serve -m NAME=SOURCE`"),
    ],
)
def test_a_refusal_names_its_cause(server, route, fields, words):
    response = server.post(f"/api/{route}", **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]
