"""Two servers side by side, each of which is ours, an earlier release or a peer."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import httpx

from benchmarks import common
from benchmarks.peer import Peer
from benchmarks.workloads import Workload
from inferry.system import host
from tests.support.server import INFERRY, serve

# Starts a server with some further flags, and gives a client for it.
Server = Callable[[str], contextlib.AbstractContextManager[httpx.Client]]


NO_REUSE = httpx.Limits(max_keepalive_connections=0)  # A peer may close one without saying so.


def inferry_server(model: Path, *flags: object, python: Path | None = None) -> Server:
    """`python` has another release installed."""
    command = (python, "-P", "-m", "inferry") if python else INFERRY
    if not python:  # Or a second measurement would find the first one's prompts.
        flags += ("--no-disk-cache",)

    @contextlib.contextmanager
    def start(setting: str) -> Iterator[httpx.Client]:
        with serve("-m", model, "--preload", *flags, *setting.split(), command=command) as server:
            server.http.timeout = 600
            yield _warmed(server.http)

    return start


def peer_server(peer: Peer, model: Path) -> Server:
    flags = ("-m", model, "-t", host.usable_cores(), "-c", 8192, "--cache-ram", 0)

    @contextlib.contextmanager
    def start(setting: str) -> Iterator[httpx.Client]:
        with (
            peer.serve(*flags, *setting.split()) as url,
            httpx.Client(base_url=url, timeout=600, limits=NO_REUSE) as client,
        ):
            yield _warmed(client)

    return start


def compare(
    ours: Server,
    theirs: Server,
    workload: Workload,
    runs: int,
    settings: Sequence[str] = ("",),
    their_workload: Workload | None = None,
) -> common.Comparison:
    """Both servers get the same requests in each run, and have seen none of them.

    Theirs gets the best of the `settings`.
    """
    their_workload = their_workload or workload

    def trial(setting: str) -> float:
        with theirs(setting) as client:
            return their_workload(client, random.Random(0))

    best = common.best_of(settings, trial) if len(settings) > 1 else settings[0]
    our_seeds, their_seeds = itertools.count(2), itertools.count(2)
    with theirs(best) as their_client, ours("") as our_client:
        comparison = common.interleave(
            runs,
            lambda: workload(our_client, random.Random(next(our_seeds))),
            lambda: their_workload(their_client, random.Random(next(their_seeds))),
        )
    return comparison._replace(setting=best)


def _warmed(client: httpx.Client) -> httpx.Client:
    client.post("/v1/completions", json={"prompt": "Warm", "max_tokens": 4})
    return client
