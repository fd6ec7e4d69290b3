"""Connections under the host's limit on open files, and between requests."""

import contextlib
import http.client
import resource
import socket

import psutil
import pytest

from tests.support import eventually
from tests.support.server import serve

FILES = 128


@pytest.fixture(scope="module")
def cramped(tiny):
    """A server whose soft limit can be raised only to `FILES`."""

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILES // 2, FILES))

    with serve("-m", tiny, "--limit=client_seconds=1", preexec_fn=limit_files) as server:
        yield server


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60))


def health(connection):
    connection.request("GET", "/health")
    response = connection.getresponse()
    response.read()
    return response.status


def test_a_flood_stays_below_the_limit_on_files_and_the_log_says_so_once(cramped):
    assert psutil.Process(cramped.process.pid).rlimit(resource.RLIMIT_NOFILE) == (FILES, FILES)
    with contextlib.ExitStack() as stack:
        flood = [
            stack.enter_context(socket.create_connection(("127.0.0.1", cramped.port), 60))
            for _ in range(2 * FILES)
        ]
        for each in flood:
            each.sendall(b"GET /health HTTP/1.1\r\n")  # It keeps its place, with no request yet.
        refusal = flood[FILES // 2].makefile("rb").read().decode()
        assert " 429 " in refusal
        assert f"(ulimit -n) is {FILES}" in refusal
    eventually(lambda: cramped.http.get("/health").status_code == 200)
    assert cramped.complete().status_code == 200
    assert cramped.log.count("open files") == 1


def test_idle_connections_give_way_to_new_ones(cramped):
    with contextlib.ExitStack() as stack:
        pool = [stack.enter_context(connect(cramped)) for _ in range(FILES)]
        assert [health(each) for each in pool] == [200] * FILES
        assert pool[0].sock.recv(1) == b""
        assert health(pool[-1]) == 200


def test_an_idle_connection_outlasts_one_that_never_asks(cramped):
    with connect(cramped) as idle:
        assert health(idle) == 200
        with socket.create_connection(("127.0.0.1", cramped.port), 60) as silent:
            assert silent.recv(1) == b""  # So `client_seconds` have passed for both.
        assert health(idle) == 200
        idle.sock.sendall(b"GET /hea")  # A request that has begun has only those seconds again.
        assert idle.sock.recv(1) == b""


def test_the_idle_time_is_a_setting(tiny):
    with serve("-m", tiny, "--limit=idle_connection_seconds=1") as server, connect(server) as idle:
        assert health(idle) == 200
        assert idle.sock.recv(1) == b""
