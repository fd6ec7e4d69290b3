"""Safe defaults, and every limit."""

import json
import random
import socket
import struct
import zlib

import pytest

from inferry import Limits
from inferry.system.gauge import JsonGauge
from tests.support import HELLO, eventually, image_part, tool
from tests.support.server import inferry, serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
IMAGES = "/v1/images/generations"
DEFAULTS = Limits()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">II", zlib.crc32(header), 0) + b"IDAT"
    )


PAST_A_LIMIT = {
    "body_values": (COMPLETIONS, lambda n: {"prompt": [1] * n}),
    "json_depth": (COMPLETIONS, lambda n: {"prompt": "a", "metadata": nested(n)}),
    "n": (COMPLETIONS, lambda n: {"prompt": "a", "n": n}),
    "prompts": (COMPLETIONS, lambda n: {"prompt": ["a"] * n}),
    "choices": (COMPLETIONS, lambda n: {"prompt": ["a"] * (n // 2 + 1), "n": 2}),
    "messages": (CHAT, lambda n: {"messages": HELLO * n}),
    "tools": (CHAT, lambda n: {"messages": HELLO, "tools": [tool(f"f{i}", {}) for i in range(n)]}),
    "stop_strings": (COMPLETIONS, lambda n: {"prompt": "a", "stop": ["x"] * n}),
    "stop_characters": (COMPLETIONS, lambda n: {"prompt": "a", "stop": "x" * n}),
    "top_logprobs": (CHAT, lambda n: {"messages": HELLO, "logprobs": True, "top_logprobs": n}),
    "grammar_characters": (COMPLETIONS, lambda n: {"prompt": "a", "guided_regex": "a" * n}),
    "grammar_rules": (COMPLETIONS, lambda n: {"prompt": "a", "guided_json": {"anyOf": [{}] * n}}),
    "images": (CHAT, lambda n: {"messages": [{"role": "user", "content": [image_part(b"")] * n}]}),
    "image_pixels": (
        CHAT,
        lambda n: {"messages": [{"role": "user", "content": [image_part(png_header(n, 1))]}]},
    ),
    "image_side": (IMAGES, lambda n: {"prompt": "a", "size": f"64x{n}"}),
    "image_steps": (IMAGES, lambda n: {"prompt": "a", "steps": n}),
    "loras": (IMAGES, lambda n: {"prompt": "a", "loras": ["a"] * n}),
    "inputs": ("/v1/embeddings", lambda n: {"input": ["a"] * n}),
    "tokenize_characters": ("/tokenize", lambda n: {"prompt": "a" * n}),
}
TESTED_ALONE = {
    "detokenize_bytes",
    "fetches_per_host",
    "idle_connection_seconds",
    "stored_response_seconds",
    "stored_response_bytes",
    "disk_cache_seconds",
    "disk_cache_bytes",
    "body_bytes",
    "input_tokens",
    "output_values",
    "queued_jobs",
    "connections",
    "client_seconds",
    "stall_seconds",
    "image_url_seconds",
    "image_url_bytes",
    "document_pages",
    "render_seconds",
    "render_bytes",
    "packed_cache_bytes",
    "file_bytes",
    "stored_bytes",
    "stored_files",
}


def exchange(server, data):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read().decode()


@pytest.mark.parametrize("limit", sorted(set(Limits.__struct_fields__) - TESTED_ALONE))
def test_input_past_a_limit_is_refused_by_name(server, limit):
    path, make = PAST_A_LIMIT[limit]
    response = server.post(path, model="tiny", **make(getattr(DEFAULTS, limit) + 1))
    assert response.status_code == 400
    assert f"the limit {limit} is" in response.json()["error"]["message"]


def test_limits_on_bodies_and_connections(tiny):
    limits = ("body_bytes=1000", "connections=3", "client_seconds=2")
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    with serve("-m", tiny, *(f"--limit={each}" for each in limits)) as server:
        declared = exchange(server, head + b"Content-Length: 1001\r\n\r\n")
        chunked = exchange(
            server, head + b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001
        )
        assert all(" 413 " in reply and "body_bytes" in reply for reply in (declared, chunked))
        stalled = exchange(server, head + b"Content-Length: 10\r\n\r\n{")
        assert " 408 " in stalled
        assert "client_seconds" in stalled

        silent = [socket.create_connection(("127.0.0.1", server.port), 30) for _ in range(3)]
        assert "the limit connections is 3" in exchange(server, head + b"\r\n")
        for connection in silent:
            with connection:
                assert connection.recv(1) == b""
        eventually(lambda: server.http.get("/health").status_code == 200)


def test_the_gauge_agrees_with_a_parser_however_the_body_is_cut():
    rng = random.Random(0)

    def build(depth):
        text = "".join(rng.choices('\\"[]{},a', k=rng.randrange(6)))
        return {text: [text, build(depth - 2)]} if depth else text

    for depth in range(2, 200, 2):
        data, gauge, size = json.dumps(build(depth)).encode(), JsonGauge(), rng.randint(1, 9)
        for start in range(0, len(data), size):
            gauge.add(data[start : start + size])
        assert (gauge.deepest, gauge.values) == (depth, depth * 3 // 2)


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": 1e999}',
    ],
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.http.post(COMPLETIONS, content=body).status_code == 400


def test_a_byte_order_mark_is_fine(server):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode("utf-8-sig")
    assert server.http.post(COMPLETIONS, content=body).status_code == 200


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/models", {}, 200),
        ("/v1/models", {"Authorization": "Bearer wrong"}, 401),
        ("/v1/models", {"Authorization": "Bearer s\xe9".encode("latin-1")}, 401),
        ("/metrics", {"Authorization": ""}, 401),
        ("/health", {"Authorization": ""}, 200),
        ("/docs", {"Authorization": ""}, 200),
        ("/health", {"Host": "rebound.example"}, 403),
        ("/health", {"Host": "localhost.rebound.example:80"}, 403),
        ("/health", {"Host": "[::1]:8642"}, 200),
        ("/v1/models", {"Origin": "https://page.example"}, 403),
        ("/v1/models", {"Origin": "null"}, 403),
        ("/v1/models", {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ("/v1/models", {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ("/v1/completions", {}, 405),
        ("/v2", {}, 404),
    ],
)
def test_host_origin_and_key(server, path, headers, status):
    response = server.http.get(path, headers=headers)
    assert response.status_code == status
    assert status == 200 or response.json()["error"]["message"]
    assert "Access-Control-Allow-Origin" not in response.headers


def test_what_is_allowed_on_request(tiny, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = [
        "--allow-host",
        "llm.example",
        "--allow-origin",
        "https://page.example",
        "--allow-download",
    ]
    with serve("-m", f"tiny={tiny}", *flags, cwd=tiny.parent.parent) as server:
        headers = {"Host": "LLM.example:443", "Origin": "https://page.example"}
        assert (
            server.http.get("/v1/models", headers=headers).headers["Access-Control-Allow-Origin"]
            == headers["Origin"]
        )
        # Even now, a name is never a path.
        assert server.complete(model=str(tiny)).status_code == 404
        assert "cannot download" in server.complete(model=f"{tiny.parent.name}/{tiny.name}").text
        eventually(lambda: len(server.get("/v1/models")["data"]) == 1)


def test_off_loopback_it_needs_a_key(tiny):
    done = inferry("serve", "-m", tiny, "--host", "0.0.0.0", "--port", 0)
    assert done.returncode == 2
    assert "--api-key" in done.stderr
