"""A made-up protocol in a real server: nothing of OpenAI's may show through."""

import json
import os
import re
import signal
import socket
import sys
from pathlib import Path

import httpx
import pytest

from inferry.protocols import registry
from tests.server import lines_protocol
from tests.support import ENDLESS, HELLO, eventually
from tests.support.server import serve

ASK = "/lines/ask"
COMMAND = (sys.executable, lines_protocol.__file__)
QUESTION = {"question": HELLO[0]["content"]}
OPTIONS = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["-m", f"tiny={tiny}", "--limit", "body_bytes=2000"]
    with serve(*flags, key="secret", command=COMMAND) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    headers = {"X-Lines-Key": "secret"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False) as http:
        yield http


def test_it_gives_the_text_of_the_equal_chat(server, client):
    chat = server.post("/v1/chat/completions", messages=HELLO, **OPTIONS).json()
    expected = chat["choices"][0]["message"]["content"]
    assert expected
    body = QUESTION | {"options": OPTIONS}
    assert client.post(ASK, json=body | {"stream": False}).json() == {"answer": expected}

    response = client.post(ASK, json=body)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    first, *middle, last = map(json.loads, response.content.removesuffix(b"\n").split(b"\n"))
    assert first == {"id": response.headers["X-Request-Id"]}
    assert "".join(each["text"] for each in middle if each != {"ping": True}) == expected
    assert last == {"tokens": 30}


def test_each_protocol_takes_only_its_own_key_header(server, client):
    refused = server.post(ASK, **QUESTION)
    assert (refused.status_code, refused.json()["problem"]) == (401, "invalid_api_key")
    assert "`X-Lines-Key: KEY`" in refused.json()["why"]
    assert "WWW-Authenticate" not in refused.headers
    refused = client.get("/v1/models")
    assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")
    assert refused.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("path", "request_parts", "status", "code"),
    [
        (ASK, {"headers": {"X-Lines-Key": "wrong"}}, 401, "invalid_api_key"),
        (ASK, {"headers": {"Host": "rebound.example"}}, 403, "host_not_allowed"),
        (ASK, {"headers": {"Origin": "https://page.example"}}, 403, "origin_not_allowed"),
        ("/lines/other", {}, 404, "route_not_found"),
        (ASK, {"method": "GET"}, 405, "method_not_allowed"),
        (ASK, {"content": b" " * 2001}, 413, "limit_exceeded"),
        (ASK, {"content": b"{"}, 400, "invalid_request"),
        (ASK, {"json": QUESTION | {"voice": "loud"}}, 400, "invalid_request"),
        (ASK, {"json": QUESTION | {"model": "other"}}, 404, "model_not_found"),
        # Only the worker knows the vocabulary, and its refusal still comes before the stream.
        (
            ASK,
            {"json": QUESTION | {"options": {"logit_bias": {"999999": 1}}}},
            400,
            "invalid_request",
        ),
    ],
)
def test_every_refusal_has_its_shape(client, path, request_parts, status, code):
    response = client.request(**{"method": "POST", "url": path} | request_parts)
    assert set(response.json()) == {"problem", "why"}
    assert (response.status_code, response.json()["problem"]) == (status, code)


def test_a_prefix_is_made_of_whole_segments(client):
    assert client.post("/linesman").json()["error"]["code"] == "route_not_found"


def test_a_connection_past_the_limit_is_refused_in_its_shape(tiny):
    with (
        serve("-m", tiny, "--limit", "connections=1", command=COMMAND) as server,
        server.http.stream("POST", ASK, json=QUESTION | {"options": ENDLESS}),
        socket.create_connection(("127.0.0.1", server.port), 30) as connection,
    ):
        connection.sendall(b"POST /lines/ask?beta=true HTTP/1.1\r\nHost: localhost\r\n\r\n")
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 429 ")
    assert json.loads(body)["problem"] == "overloaded"


def test_its_own_rules_sort_the_undeclared_fields(client):
    # To OpenAI's protocol, `user` is harmless and this `mirostat` is refused.
    fields = {"tag": "a", "voice": "none", "user": "b", "mirostat": 2}
    response = client.post(ASK, json=QUESTION | {"options": {"max_tokens": 1}} | fields)
    assert response.status_code == 200
    assert response.headers["X-Inferry-Ignored-Fields"] == "user, mirostat"


def test_its_stream_is_kept_alive_and_fails_in_its_own_framing(server, client):
    with client.stream("POST", ASK, json=QUESTION | {"options": ENDLESS}) as response:
        pid = server.worker()["pid"]
        os.kill(pid, signal.SIGSTOP)
        data = b""
        killed = False
        for piece in response.iter_bytes():
            data += piece
            if not killed and b'{"ping":true}\n' in data:
                os.kill(pid, signal.SIGKILL)
                killed = True
    lines = [json.loads(line) for line in data.removesuffix(b"\n").split(b"\n")]
    assert {"ping": True} in lines
    assert lines[-1]["problem"] == "worker_crashed"


def test_its_jobs_are_listed_counted_and_cancelled_like_any(server, client):
    with client.stream("POST", ASK, json=QUESTION | {"options": ENDLESS}) as response:
        job_id = response.headers["X-Request-Id"]
        eventually(lambda: server.job_state(job_id) == "decode")
    eventually(lambda: f"id={job_id} model=tiny job=cancelled" in server.log)
    assert 'route="/lines/ask",status="200"' in server.http.get("/metrics").text


def test_the_reference_describes_it(server):
    document = server.get("/openapi.json")
    operation = document["paths"][ASK]["post"]
    assert operation["description"] == "Answers one question."
    assert operation["security"] == [{"X-Lines-Key": []}, {}]
    assert document["components"]["securitySchemes"]["X-Lines-Key"]["name"] == "X-Lines-Key"
    error_schema = operation["responses"]["default"]["content"]["application/json"]["schema"]
    assert error_schema["required"] == ["problem", "why"]
    assert "POST /lines/ask" in server.http.get("/docs").text


def test_a_route_outside_its_protocols_prefixes_is_refused(monkeypatch):
    misplaced = lines_protocol.Lines()
    misplaced.path_prefixes = ("/elsewhere",)
    monkeypatch.setattr(registry, "PROTOCOLS", [*registry.PROTOCOLS, misplaced])
    with pytest.raises(ValueError, match="Lines do not cover its route /lines/ask"):
        registry.check_prefixes()


def test_the_manual_shows_this_protocol():
    page = Path(__file__).parents[2] / "docs" / "adding-a-protocol.md"
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    assert "\n\n".join(examples) in Path(lines_protocol.__file__).read_text("utf-8")
    assert "class Lines(Protocol)" in examples[-1]
