"""Keys, source checks, limits, cancellation and metrics, on the routes for agents and editors."""

import json
import re
import socket

import pytest

from inferry.protocols.openai.responses.body import ResponsesBody
from inferry.protocols.openai.responses.request import translate
from inferry.protocols.openai.responses.writer import ResponseWriter
from inferry.protocols.openai.streams import ResponseStream
from inferry.service.budget import Budget, Reservation
from inferry.service.job_state import JobState
from tests.support import ENDLESS, eventually, specification

POSTS = ["/infill", "/rerank", "/v2/rerank", "/v1/responses/input_tokens"]
OTHERS = [
    ("GET", "/v1/responses/{id:path}"),
    ("DELETE", "/v1/responses/{id:path}"),
    ("GET", "/v1/responses/{id:path}/input_items"),
]


@pytest.mark.parametrize(("method", "template"), [*(("POST", path) for path in POSTS), *OTHERS])
def test_strangers_are_refused_and_counted(server, method, template):
    path = template.replace("{id:path}", "resp-1")
    for headers, status, code in (
        ({"Authorization": "Bearer wrong"}, 401, "invalid_api_key"),
        ({"Host": "other.example"}, 403, "host_not_allowed"),
        ({"Origin": "https://other.example"}, 403, "origin_not_allowed"),
    ):
        response = server.http.request(method, path, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    sample = f'inferry_request_seconds_count{{route="{template}",status="401"}}'
    assert sample in server.http.get("/metrics").text


@pytest.mark.parametrize("path", POSTS)
def test_a_body_past_the_limit_is_refused_unread(server, path):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.key}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(f"{head}Content-Length: {2**30}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("stream", [False, True])
def test_an_infill_is_cancelled_by_its_id_and_by_leaving(agent, stream):
    server, _ = agent
    body = {"input_prefix": "a", "input_suffix": "b", "stream": stream, **ENDLESS}
    for by_id in (False, True):
        job_id = f"gap-{stream}-{by_id}"
        with server.send("/infill", job_id, **body):
            eventually(lambda job_id=job_id: server.job_state(job_id) == "decode")
            if by_id:
                assert server.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
        eventually(lambda job_id=job_id: re.search(f"id={job_id} .*job=cancelled", server.log))


def test_a_silent_response_is_kept_alive_by_an_event_with_data():
    body = ResponsesBody()
    translation = translate(body, [])
    job = JobState("resp-1", "tiny", translation.request, Reservation(Budget(2**30, id)))
    stream = ResponseStream(ResponseWriter(body, translation, job, None))
    stream.opening()
    name, data = stream.keep_alive().decode().strip().splitlines()
    event = json.loads(data.removeprefix("data: "))
    assert (name, event["sequence_number"]) == ("event: response.in_progress", 2)
    specification.validate(event, "ResponseStreamEvent")
