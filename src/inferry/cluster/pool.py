"""Keeps replicas on every live node, and takes each call to the least loaded until it is done."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import msgspec

from inferry.cluster import actors
from inferry.cluster.actors import CALLS_AT_ONCE, Actor, LostError, Node
from inferry.cluster.connection import Cluster
from inferry.cluster.messages import Answer, Call, Plan
from inferry.core.errors import InferryError

WATCH_SECONDS = 0.5
STRAGGLER_SECONDS = 10  # The first replicas wait for the rest, or they would take all the work.
MOST_LOSSES = 3  # In a row, with nothing finished between them. Then a place stays empty.
MOST_CRASHES = 2  # Nodes whose workers one call may kill.

log = logging.getLogger("inferry")


@dataclasses.dataclass(eq=False)
class _Place:
    """Where a replica runs, and its successors."""

    node: Node
    actor: Actor | None = None  # While it takes calls.
    load: int = 0
    losses: int = 0
    crashed: bool = False  # Whether its latest call ended with its worker.
    vacant_since: float = dataclasses.field(default_factory=time.monotonic)
    lost: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


@dataclasses.dataclass(eq=False)
class _Waiter:
    avoided: dict[Node, Answer]
    turn: asyncio.Future[_Place | None]


class Pool:
    def __init__(self, cluster: Cluster, plan: Plan) -> None:
        self._cluster, self._plan = cluster, plan
        self._said: set[str] = set()
        self._places: list[_Place] = []

    @property
    def size(self) -> int:
        """The replicas that take calls now."""
        return sum(place.actor is not None for place in self._places)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Calls are made within it. Nothing starts before the first, or before `start`."""
        self._places, self._waiting = [], deque[_Waiter]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()
        self._error: BaseException | None = None
        self._last_loss = ""
        try:
            yield
        finally:
            for task in (tasks := list(self._tasks)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def start(self) -> None:
        if not (self._tasks or self._started.is_set()):
            self._spawn(self._watch())
        await self._started.wait()
        if self._error:
            raise self._error

    async def call(self, call: Call, kind: Any) -> Any:
        """Its result, as a `kind`. A model fails to load only where it does so on every node.

        A node whose worker keeps dying is soon the least loaded, so a crash sends a call elsewhere.
        """
        await self.start()
        data, unable = msgspec.msgpack.encode(call), dict[Node, Answer]()
        while place := await self._take(unable):
            try:
                answer = await self._send(place, data)
            finally:
                place.load -= 1
                self._dispatch()
            if answer and (answer.unable or answer.crashed):
                unable[place.node] = answer
                if sum(each.crashed for each in unable.values()) == MOST_CRASHES:
                    break
            elif answer:
                for node, refusal in unable.items():
                    cause = refusal.unable or "a worker died"
                    self._say(f"other nodes do the work of {node.name}, where {cause}")
                return msgspec.msgpack.decode(answer.result, type=kind)
        # A crash is worth another try, and a node that lacks the model must not hide it.
        last = max(reversed(unable.values()), key=lambda each: each.crashed)
        return msgspec.msgpack.decode(last.result, type=kind)

    async def _send(self, place: _Place, data: bytes) -> Answer | None:
        if not (actor := place.actor):
            return None
        try:
            answer = await actor.answer(data)
        except LostError as error:
            if place.actor is actor:
                self._lose(place, error)
            return None
        place.losses, place.crashed = 0, answer.crashed
        for warning in answer.warnings:
            self._say(warning)
        return answer

    async def _take(self, avoided: dict[Node, Answer]) -> _Place | None:
        """StepBudget on a replica. None where only avoided nodes are left."""
        waiter = _Waiter(avoided, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        self._dispatch()
        place = await waiter.turn
        if self._error:
            raise self._error
        return place

    def _dispatch(self) -> None:
        passed: list[_Waiter] = []
        while self._waiting:
            free = [each for each in self._places if each.actor and each.load < CALLS_AT_ONCE]
            if not (free or self._error):
                break
            waiter = self._waiting.popleft()
            if waiter.turn.done():  # It was cancelled.
                continue
            if suitable := [each for each in free if each.node not in waiter.avoided]:
                sound = [each for each in suitable if not (waiter.avoided and each.crashed)]
                place = min(sound or suitable, key=lambda each: each.load)
                place.load += 1
                waiter.turn.set_result(place)
            elif self._error or not self._has_hope(waiter):
                waiter.turn.set_result(None)
            else:
                passed.append(waiter)
        self._waiting.extendleft(reversed(passed))

    def _has_hope(self, waiter: _Waiter) -> bool:
        return any(
            place.actor or self._is_expected(place, self._cluster.patience)
            for place in self._places
            if place.node not in waiter.avoided
        )

    def _is_expected(self, place: _Place, seconds: float) -> bool:
        waited = time.monotonic() - place.vacant_since
        return not place.actor and place.losses < MOST_LOSSES and waited < seconds

    async def _watch(self) -> None:
        await self._cluster.join()
        keepers: dict[_Place, asyncio.Task[None]] = {}
        served_at = time.monotonic()
        while True:
            nodes = await asyncio.to_thread(actors.live_nodes)
            for place in [each for each in self._places if each.node not in nodes]:
                self._say(f"the node {place.node.name} has gone")
                self._places.remove(place)
                keepers.pop(place).cancel()
            known = {place.node for place in self._places}
            for node in [each for each in nodes if each not in known] * self._cluster.replicas:
                self._places.append(place := _Place(node))
                keepers[place] = self._spawn(self._keep(place))
            if self.size:
                served_at = time.monotonic()
            elif time.monotonic() - served_at > self._cluster.patience:
                raise InferryError(
                    f"{self._why_none()}; after {self._cluster.patience:g} s without a replica, "
                    "the run stops. The same command resumes it"
                )
            self._review()
            await asyncio.sleep(WATCH_SECONDS)

    def _why_none(self) -> str:
        if not self._places:
            return "the Ray cluster has no live node with CPUs"
        if any(place.losses for place in self._places):
            return f"the replicas were lost ({self._last_loss})"
        return "no replica has started, as happens where other Ray jobs hold the CPUs"

    async def _keep(self, place: _Place) -> None:
        while place.losses < MOST_LOSSES:
            actor = Actor(place.node, self._cluster.replicas)
            place.lost.clear()
            try:
                await actor.start(self._plan)
                place.actor = actor
                self._review()
                await place.lost.wait()
            except LostError as error:
                self._lose(place, error)
            finally:
                place.actor = None
                actor.kill()
            await asyncio.sleep(2 * WATCH_SECONDS)  # Its node may turn out to have gone too.
        self._say(f"a replica on {place.node.name} is given up: {self._last_loss}")

    def _lose(self, place: _Place, error: LostError) -> None:
        if place.actor:
            self._say(f"a replica on {place.node.name} was lost; its work is sent again")
        place.actor, place.vacant_since, self._last_loss = None, time.monotonic(), str(error)
        place.losses += 1
        place.lost.set()

    def _review(self) -> None:
        if self.size and not any(self._is_expected(p, STRAGGLER_SECONDS) for p in self._places):
            self._started.set()
        self._dispatch()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        """An error in the background is every call's."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or error
            self._started.set()
            self._dispatch()

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)
