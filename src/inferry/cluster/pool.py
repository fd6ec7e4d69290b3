"""Keeps replicas on every live node, and takes each call to the least loaded until it is done."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import msgspec

from inferry.cluster import actors
from inferry.cluster.actors import CALLS_AT_ONCE, Actor, ActorLostError, Node
from inferry.cluster.connection import Cluster
from inferry.cluster.messages import ReplicaAnswer, ReplicaCall, ReplicaConfig
from inferry.core.errors import InferryError

WATCH_SECONDS = 0.5
STRAGGLER_SECONDS = 10  # The first replicas wait for the rest, or they would take all the work.
MOST_LOSSES = 3  # Actors lost in a row, with nothing finished. Then the replica is given up.
MOST_CRASHES = 2  # Nodes whose workers one call may kill.

log = logging.getLogger("inferry")


@dataclasses.dataclass(eq=False)
class _ReplicaState:
    """One replica of a node. It outlives its actor, which is replaced when it is lost."""

    node: Node
    actor: Actor | None = None  # Set only while it takes calls.
    load: int = 0  # Its calls in flight.
    losses: int = 0
    crashed: bool = False  # Whether its worker died in its latest call.
    down_since: float = dataclasses.field(default_factory=time.monotonic)
    lost: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    def is_expected(self, patience: float) -> bool:
        """Whether it is down, and still worth waiting for."""
        waited = time.monotonic() - self.down_since
        return not self.actor and self.losses < MOST_LOSSES and waited < patience


@dataclasses.dataclass(eq=False)
class _WaitingCall:
    failed_on: dict[Node, ReplicaAnswer]  # The nodes that it must avoid, with what each answered.
    assigned: asyncio.Future[_ReplicaState | None]


class ReplicaPool:
    """The replicas of one run, and the queue of calls that wait for room on one of them.

    `on_resize` is told how many replicas take calls, whenever that may have changed.
    """

    def __init__(
        self, cluster: Cluster, config: ReplicaConfig, on_resize: Callable[[int], None]
    ) -> None:
        self._cluster = cluster
        self._config = config
        self._on_resize = on_resize
        self._replicas: list[_ReplicaState] = []
        self._waiting: deque[_WaitingCall] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()
        self._error: BaseException | None = None  # That of a background task.
        self._last_loss = ""
        self._warnings: set[str] = set()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Calls are made inside this context. Nothing starts before the first, or `start`."""
        try:
            yield
        finally:
            tasks = list(self._tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def start(self) -> None:
        """Joins the cluster, and waits for its replicas."""
        if not self._tasks and not self._started.is_set():
            self._spawn(self._watch_nodes())
        await self._started.wait()
        if self._error:
            raise self._error

    async def call(self, call: ReplicaCall, result_type: Any) -> Any:
        """Sends the call until a replica has a result for it.

        A model counts as failing to load only where it does so on every node. A crash also sends
        the call to another node, since one whose worker keeps dying is soon the least loaded.
        """
        await self.start()
        data = msgspec.msgpack.encode(call)
        failed_on: dict[Node, ReplicaAnswer] = {}
        crashes: dict[Node, ReplicaAnswer] = {}
        while len(crashes) < MOST_CRASHES:
            replica = await self._reserve(failed_on)
            if replica is None:
                break
            answer = await self._send(replica, data)
            if answer is None:
                continue
            if not answer.load_error and not answer.crashed:
                for node, failed in failed_on.items():
                    cause = failed.load_error or "a worker died"
                    self._warn_once(f"other nodes do the work of {node.name}, where {cause}")
                return msgspec.msgpack.decode(answer.result, type=result_type)
            failed_on[replica.node] = answer
            if answer.crashed:
                crashes[replica.node] = answer
        # A crash is worth another try, so a node that lacks the model must not hide it.
        *_, last = (crashes or failed_on).values()
        return msgspec.msgpack.decode(last.result, type=result_type)

    async def _reserve(self, failed_on: dict[Node, ReplicaAnswer]) -> _ReplicaState | None:
        """Waits for room on a replica. None where the call has failed on every node."""
        waiting = _WaitingCall(failed_on, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._dispatch()
        replica = await waiting.assigned
        if self._error:
            raise self._error
        return replica

    async def _send(self, replica: _ReplicaState, data: bytes) -> ReplicaAnswer | None:
        """Uses up a reservation. None where the actor is lost before it answers."""
        actor = replica.actor
        try:
            if actor is None:
                return None
            answer = await actor.answer(data)
            replica.losses = 0
            replica.crashed = answer.crashed
        except ActorLostError as error:
            if replica.actor is actor:  # Otherwise another call has noticed already.
                self._note_loss(replica, error)
            return None
        finally:
            replica.load -= 1
            self._dispatch()
        for warning in answer.warnings:
            self._warn_once(warning)
        return answer

    def _dispatch(self) -> None:
        """Assigns waiting calls in their order, passing those that no free replica suits."""
        passed: list[_WaitingCall] = []
        while self._waiting:
            free = [each for each in self._replicas if each.actor and each.load < CALLS_AT_ONCE]
            if not free and not self._error:
                break
            waiting = self._waiting.popleft()
            if waiting.assigned.cancelled():
                continue
            if replica := _choose(free, waiting):
                replica.load += 1
                waiting.assigned.set_result(replica)
            elif self._error or not self._has_untried_node(waiting):
                waiting.assigned.set_result(None)
            else:
                passed.append(waiting)
        self._waiting.extendleft(reversed(passed))

    def _has_untried_node(self, waiting: _WaitingCall) -> bool:
        return any(
            replica.actor or replica.is_expected(self._cluster.patience)
            for replica in self._replicas
            if replica.node not in waiting.failed_on
        )

    async def _watch_nodes(self) -> None:
        """Follows the nodes as they come and go, and ends the run if no replica is up for long."""
        await self._cluster.join()
        keepers: dict[_ReplicaState, asyncio.Task[None]] = {}
        served_at = time.monotonic()
        while True:
            nodes = await asyncio.to_thread(actors.live_nodes)
            gone = [replica for replica in self._replicas if replica.node not in nodes]
            for replica in gone:
                self._warn_of_loss(replica)
                self._warn_once(f"the node {replica.node.name} has gone")
                self._replicas.remove(replica)
                keepers.pop(replica).cancel()
            known = {replica.node for replica in self._replicas}
            joined = [node for node in nodes if node not in known]
            for _ in range(self._cluster.replicas):
                for node in joined:
                    replica = _ReplicaState(node)
                    self._replicas.append(replica)
                    keepers[replica] = self._spawn(self._keep_running(replica))
            if self._count_live():
                served_at = time.monotonic()
            elif time.monotonic() - served_at > self._cluster.patience:
                raise InferryError(
                    f"{self._why_no_replica()}; after {self._cluster.patience:g} s without a "
                    "replica, the run stops. The same command resumes it"
                )
            self._replicas_changed()
            await asyncio.sleep(WATCH_SECONDS)

    def _why_no_replica(self) -> str:
        if not self._replicas:
            return "the Ray cluster has no live node with CPUs"
        if any(replica.losses for replica in self._replicas):
            return f"the replicas were lost ({self._last_loss})"
        return "no replica has started, as happens where other Ray jobs hold the CPUs"

    async def _keep_running(self, replica: _ReplicaState) -> None:
        """Starts the replica's actor, and another whenever that is lost."""
        while replica.losses < MOST_LOSSES:
            actor = Actor(replica.node, self._cluster.replicas)
            replica.lost.clear()
            try:
                await actor.start(self._config)
                replica.actor = actor
                self._replicas_changed()
                await replica.lost.wait()
            except ActorLostError as error:
                self._note_loss(replica, error)
            finally:
                replica.actor = None
                actor.kill()
            await asyncio.sleep(2 * WATCH_SECONDS)  # Its node may turn out to have gone too.
        self._warn_once(f"a replica on {replica.node.name} is given up: {self._last_loss}")

    def _warn_of_loss(self, replica: _ReplicaState) -> None:
        """Either a failed call or the list of nodes may be the first to show the loss."""
        if replica.actor:
            self._warn_once(f"a replica on {replica.node.name} was lost; its work is sent again")

    def _note_loss(self, replica: _ReplicaState, error: ActorLostError) -> None:
        self._warn_of_loss(replica)
        replica.actor = None
        replica.down_since = time.monotonic()
        replica.losses += 1
        replica.lost.set()
        self._last_loss = str(error)

    def _count_live(self) -> int:
        return len([replica for replica in self._replicas if replica.actor])

    def _replicas_changed(self) -> None:
        live = self._count_live()
        has_stragglers = any(replica.is_expected(STRAGGLER_SECONDS) for replica in self._replicas)
        if live and not has_stragglers:
            self._started.set()
        self._on_resize(live)
        self._dispatch()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        """An error in the background is raised by every call."""
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self._error = self._error or task.exception()
            self._started.set()
            self._dispatch()

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)


def _choose(free: list[_ReplicaState], waiting: _WaitingCall) -> _ReplicaState | None:
    """The least loaded replica on a node where the call has not failed."""
    candidates = [replica for replica in free if replica.node not in waiting.failed_on]
    if waiting.failed_on:  # It has few tries left, so it avoids a replica that has just crashed.
        candidates = [replica for replica in candidates if not replica.crashed] or candidates
    return min(candidates, key=lambda replica: replica.load, default=None)
