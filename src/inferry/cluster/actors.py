"""Ray's nodes and actors, reduced to what the pool needs."""

import functools
import math
from typing import Any, NamedTuple

import msgspec

import inferry
from inferry.cluster.messages import NodeShare, ReplicaAnswer, ReplicaConfig
from inferry.core.errors import InferryError, ShutdownError
from inferry.core.limits import FULL_WINDOW

CALLS_AT_ONCE = FULL_WINDOW


class ActorLostError(Exception):
    """The actor has gone, or its node has. Nothing is known of its work."""


class Node(NamedTuple):
    """A live machine of the cluster."""

    id: str
    name: str
    cpus: float
    gpus: float

    def share(self, replicas: int) -> NodeShare:
        return NodeShare(_divide(self.cpus, replicas), _divide(self.gpus, replicas), replicas)


def _divide(amount: float, replicas: int) -> float:
    """Ray gives an actor either whole units or a part of one, which it counts in 1/10,000s."""
    if amount >= replicas or amount == 0:
        return amount // replicas
    replicas_per_unit = math.ceil(replicas / amount)
    return math.floor(10_000 / replicas_per_unit) / 10_000


def live_nodes() -> list[Node]:
    """Leaves out a node with no CPUs, as a head often is: it is meant to get no work."""
    import ray

    return [
        Node(
            node["NodeID"],
            f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})",
            node["Resources"]["CPU"],
            node["Resources"].get("GPU", 0),
        )
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]


@functools.cache
def _actor_class() -> Any:
    import ray

    class InferryReplica:
        """A local class travels as code, so it runs on a node that has no Inferry, and says so."""

        async def start(self, version: str, setup: bytes) -> str | None:
            import sys

            try:
                from inferry import __version__

                if __version__ != version:
                    return f"has Inferry {__version__}"
                from inferry.cluster.replica import Replica
            except ImportError as error:
                return f"cannot import Inferry in {sys.executable} ({error})"
            self._replica = Replica(setup)
            return None

        async def answer(self, call: bytes) -> bytes:
            return await self._replica.answer(call)

    return ray.remote(InferryReplica)


class Actor:
    """The handle of one Ray actor, which is pinned to a node and holds a `Replica`."""

    def __init__(self, node: Node, replicas: int) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._node = node
        self._share = node.share(replicas)
        placed = _actor_class().options(
            num_cpus=self._share.cpus,
            num_gpus=self._share.gpus,
            max_concurrency=CALLS_AT_ONCE,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        )
        self._handle = placed.remote()

    async def start(self, config: ReplicaConfig) -> None:
        """It waits for as long as other jobs hold the node's CPUs."""
        setup = msgspec.msgpack.encode((config, self._share))
        version = inferry.__version__
        problem = await self._get(self._handle.start.remote(version, setup))
        if problem:
            raise InferryError(
                f"the node {self._node.name} {problem}; "
                f"install Inferry {version} there with its ray extra, and start its Ray again"
            )

    async def answer(self, call: bytes) -> ReplicaAnswer:
        data = await self._get(self._handle.answer.remote(call))
        answer = msgspec.msgpack.decode(data, type=ReplicaAnswer)
        if answer.fault and answer.fault.code == ShutdownError.code:
            raise ActorLostError(answer.fault.message)
        if answer.fault:
            raise InferryError(f"on the node {self._node.name}: {answer.fault.message}")
        return answer

    def kill(self) -> None:
        import ray

        ray.kill(self._handle)

    async def _get(self, reference: Any) -> Any:
        from ray import exceptions

        try:
            return await reference
        except exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if cause is None or isinstance(cause, exceptions.RayError):
                raise ActorLostError(str(error).strip().partition("\n")[0]) from None
            raise InferryError(f"on the node {self._node.name}: {cause!r}") from None
