"""The pool's decisions, with scripted nodes in Ray's place."""

import asyncio
import itertools
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from inferry.cluster import pool
from inferry.cluster.actors import CALLS_AT_ONCE, ActorLostError, Node
from inferry.cluster.messages import ReplicaAnswer, TokenizeCall
from inferry.core.errors import InferryError


@pytest.fixture
def spread(monkeypatch):
    """Each node is a function that answers its calls. Gives the calls' results."""

    def run(nodes, calls, patience=30, on_resize=lambda replicas: None):
        class Actor:
            def __init__(self, node, replicas):
                self.behave = nodes[node.name]

            async def start(self, config):
                pass

            async def answer(self, call):
                await asyncio.sleep(0)
                return await self.behave()

            def kill(self):
                pass

        monkeypatch.setattr(pool, "Actor", Actor)
        monkeypatch.setattr(pool, "WATCH_SECONDS", 0.005)
        monkeypatch.setattr(pool.actors, "live_nodes", lambda: [Node(n, n, 1, 0) for n in [*nodes]])
        cluster = SimpleNamespace(replicas=1, patience=patience, join=lambda: asyncio.sleep(0))

        async def work():
            replicas = pool.ReplicaPool(cluster, None, on_resize)
            async with asyncio.timeout(30), replicas.open():
                return await asyncio.gather(
                    *(replicas.call(TokenizeCall(""), str) for _ in range(calls))
                )

        return Counter(asyncio.run(work()))

    return run


def says(text, load_error=None, crashed=False):
    async def behave():
        return ReplicaAnswer(msgspec.Raw(msgspec.msgpack.encode(text)), load_error, crashed)

    return behave


async def dies():
    raise ActorLostError("it ran out of memory")


def test_calls_go_to_the_least_loaded(spread):
    assert spread({"a": says("a"), "b": says("b")}, 10) == {"a": 5, "b": 5}


def test_a_slow_node_holds_one_window_and_no_more(spread):
    done, calls = [], 5 * CALLS_AT_ONCE

    async def fast():
        done.append(None)
        return await says("fast")()

    async def slow():
        while len(done) < calls - CALLS_AT_ONCE:
            await asyncio.sleep(0.001)
        return await says("slow")()

    assert spread({"a": slow, "b": fast}, calls)["slow"] == CALLS_AT_ONCE


def test_a_model_fails_to_load_only_where_it_does_so_everywhere(spread, caplog):
    lacking = says("failed", "there is no folder /m")
    assert spread({"a": lacking, "b": says("done")}, 300) == {"done": 300}
    assert caplog.messages == ["other nodes do the work of a, where there is no folder /m"]
    assert spread({"a": lacking, "b": lacking}, 300) == {"failed": 300}


def test_a_crash_sends_a_call_to_one_other_node(spread, caplog):
    sent = []

    async def crashes():
        sent.append(None)
        return await says("crashed", crashed=True)()

    assert spread({"a": crashes, "b": says("done")}, 30) == {"done": 30}
    assert caplog.messages == ["other nodes do the work of a, where a worker died"]
    # Only the first to crash cannot know that the other node is as bad.
    assert spread({"a": crashes, "b": crashes, "c": says("done")}, 30) == {"done": 29, "crashed": 1}
    assert spread({"a": crashes, "b": says("failed", "there is no folder")}, 2) == {"crashed": 2}
    sent.clear()
    assert spread(dict.fromkeys("abcd", crashes), 1) == {"crashed": 1}
    assert len(sent) == pool.MOST_CRASHES


def test_with_no_node_left_the_run_stops(spread):
    async def goes():
        nodes.clear()
        await dies()

    nodes = {"a": goes}
    with pytest.raises(InferryError, match=r"no live node.*same command resumes"):
        spread(nodes, 3, patience=0.2)


def test_the_pool_says_how_many_replicas_take_calls(spread):
    sizes = []

    async def leaves():
        del nodes["b"]
        await dies()

    async def outlasts():
        while sizes[-1] != 1:
            await asyncio.sleep(0.001)
        return await says("done")()

    nodes = {"a": outlasts, "b": leaves}
    assert spread(nodes, 2, on_resize=sizes.append) == {"done": 2}
    assert [size for size, _ in itertools.groupby(sizes)] == [0, 1, 2, 1]


def test_a_call_that_kills_every_replica_is_not_sent_for_ever(spread):
    with pytest.raises(InferryError, match="ran out of memory"):
        spread({"a": dies}, 1, patience=0.3)


@pytest.mark.parametrize(
    ("cpus", "replicas", "each"), [(8, 1, 8), (8, 3, 2), (1, 3, 0.3333), (2, 3, 0.5)]
)
def test_replicas_fit_their_node(cpus, replicas, each):
    share = Node("", "", cpus, 0).share(replicas)
    assert (share.cpus, share.gpus) == (each, 0)
