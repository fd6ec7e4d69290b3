"""The cluster's target with a real replica, which runs in this process in place of Ray."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from inferry import Limits, ModelNotFoundError
from inferry.batch import Client, Item
from inferry.cluster import pool
from inferry.cluster.actors import Node
from inferry.cluster.messages import ReplicaAnswer, ReplicaConfig
from inferry.cluster.replica import Replica
from inferry.cluster.target import ClusterTarget
from inferry.core.options import ModelOptions
from inferry.service.catalog import CatalogConfig
from inferry.targets.base import VisionModel
from tests.support import noise

IMAGE = noise(60, 40)


class InProcessActor:
    def __init__(self, node, replicas):
        self.share = node.share(replicas)

    async def start(self, config):
        self.replica = Replica(msgspec.msgpack.encode((config, self.share)))

    async def answer(self, call):
        answer = msgspec.msgpack.decode(await self.replica.answer(call), type=ReplicaAnswer)
        assert answer.fault is None
        return answer

    def kill(self):
        self.replica._session.shutdown(force=True)


@pytest.fixture
def target_for(monkeypatch):
    monkeypatch.setattr(pool, "Actor", InProcessActor)
    monkeypatch.setattr(pool.actors, "live_nodes", lambda: [Node("a", "a", 1, 0)])
    cluster = SimpleNamespace(replicas=1, patience=30, join=lambda: asyncio.sleep(0))

    def make(model):
        catalog = CatalogConfig({"model": ModelOptions.of(model, {})})
        return ClusterTarget(cluster, ReplicaConfig(catalog, Limits(), None))

    return make


def test_a_replica_gives_what_a_local_model_gives(target_for, session, seeing):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    items = [Item(IMAGE, max_tokens=4), Item(IMAGE, json_schema=schema | {"type": "object"})]
    results = Client(VisionModel("", lambda pacing: target_for(seeing))).run(items)
    assert [result.error for result in results] == [None, None]
    assert results == Client(session, seeing).run(items)


def test_a_replicas_error_keeps_its_class_and_is_not_tried_again(target_for, tmp_path):
    absent = VisionModel("", lambda pacing: target_for(tmp_path / "absent"))
    (result,) = Client(absent).run([Item(IMAGE)])
    assert (result.tries, result.error.code) == (1, "model_not_found")
    assert isinstance(result.error.cause, ModelNotFoundError)


def test_a_replica_tokenizes(target_for, session, tiny):
    async def ask():
        target = target_for(tiny)
        async with target.connect():
            return await target.tokenize("<doctag>")

    expected = session.text(tiny).tokenize("<doctag>", add_special_tokens=False).tokens
    assert asyncio.run(ask()) == expected
