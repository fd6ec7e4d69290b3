"""The gate and `for_each`. No test waits for a clock: each lets the loop run until it is idle."""

import asyncio
import functools
import random

import pytest

from inferry.system.concurrency import Gate, for_each


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 60))

    return run


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


class Holders:
    """Tasks that hold a gate until they are told to leave."""

    def __init__(self, gate):
        self.gate = gate
        self.inside = []
        self.tasks = {}
        self._told = {}

    async def arrive(self, **weights):
        for name, weight in weights.items():
            self._told[name] = asyncio.Event()
            self.tasks[name] = asyncio.create_task(self._hold(name, weight))
        await settle()

    async def leave(self, name):
        self._told[name].set()
        await settle()

    async def _hold(self, name, weight):
        async with self.gate.hold(weight):
            self.inside.append(name)
            try:
                await self._told[name].wait()
            finally:
                self.inside.remove(name)


@on_a_loop
async def test_light_tasks_do_not_pass_a_heavy_one():
    holders = Holders(Gate(4))
    await holders.arrive(a=2, heavy=4, b=1, c=1)
    assert holders.inside == ["a"]
    await holders.leave("a")
    assert holders.inside == ["heavy"]
    await holders.leave("heavy")
    assert holders.inside == ["b", "c"]


@on_a_loop
async def test_a_task_that_is_heavier_than_the_gate_runs_alone():
    holders = Holders(Gate(4))
    await holders.arrive(a=1, huge=99, b=1)
    await holders.leave("a")
    assert holders.inside == ["huge"]
    await holders.leave("huge")
    assert holders.inside == ["b"]


@on_a_loop
async def test_a_task_that_comes_straight_back_goes_to_the_end_of_the_queue():
    gate = Gate(1)
    order = []

    async def visit_twice(name):
        for _ in range(2):
            async with gate.hold():
                order.append(name)
                await asyncio.sleep(0)

    await asyncio.gather(*map(visit_twice, "abc"))
    assert order == list("abcabc")


@on_a_loop
async def test_growing_admits_at_once_and_shrinking_evicts_nobody():
    holders = Holders(Gate(1))
    await holders.arrive(a=1, b=1, c=1, d=1)
    holders.gate.resize(3)
    await settle()
    assert holders.inside == ["a", "b", "c"]
    holders.gate.resize(2)
    await holders.leave("a")
    assert holders.inside == ["b", "c"]
    await holders.leave("b")
    assert holders.inside == ["c", "d"]


@on_a_loop
async def test_a_cancelled_waiter_lets_in_those_behind_it():
    holders = Holders(Gate(4))
    await holders.arrive(a=2, heavy=4, b=2)
    holders.tasks["heavy"].cancel()
    await settle()
    assert holders.inside == ["a", "b"]


@on_a_loop
async def test_a_waiter_that_is_cancelled_as_it_is_admitted_passes_its_room_on():
    holders = Holders(Gate(1))
    await holders.gate.acquire()
    await holders.arrive(a=1, b=1)
    holders.gate.release()
    holders.tasks["a"].cancel()
    await settle()
    assert holders.inside == ["b"]


@pytest.mark.parametrize("seed", range(5))
@on_a_loop
async def test_random_cancellations_keep_the_order_and_leak_no_room(seed):
    rng = random.Random(seed)
    gate = Gate(10)
    admitted = []
    weights_inside = {}

    async def visit(number, weight, steps):
        async with gate.hold(weight):
            admitted.append(number)
            weights_inside[number] = weight
            try:
                assert sum(weights_inside.values()) <= 10 or len(weights_inside) == 1
                await asyncio.sleep(0)  # Those that were admitted with it get to run.
                assert all(n in admitted or tasks[n].cancelling() for n in range(number))
                for _ in range(steps):
                    await asyncio.sleep(0)
            finally:
                del weights_inside[number]

    tasks = []
    for number in range(300):
        tasks.append(asyncio.create_task(visit(number, rng.randint(1, 12), rng.randint(0, 4))))
        if rng.random() < 0.3:
            rng.choice(tasks[-20:]).cancel()
        await asyncio.sleep(0)
    await asyncio.wait(tasks)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert 100 < len(admitted) < 300
    holders = Holders(gate)
    await holders.arrive(nine=9, tenth=1, eleventh=1)
    assert holders.inside == ["nine", "tenth"]


@on_a_loop
async def test_for_each_takes_an_item_only_when_there_is_room():
    gate = Gate(2)
    taken = []
    go_on = asyncio.Event()

    def items():
        for number in range(9):
            taken.append(number)
            yield number

    run = asyncio.create_task(for_each(items(), lambda _: go_on.wait(), gate))
    await settle()
    assert taken == [0, 1]
    gate.resize(5)
    await settle()
    assert taken == [0, 1, 2, 3, 4]
    go_on.set()
    await run
    assert taken == list(range(9))


@on_a_loop
async def test_the_first_error_cancels_the_other_items_and_lets_them_clean_up():
    gate = Gate(5)
    cleaned = []

    async def work(number):
        if number == 1:
            await settle()
            raise ValueError("the second")
        try:
            await asyncio.Event().wait()
        finally:
            await settle()
            cleaned.append(number)

    with pytest.raises(ValueError, match="the second"):
        await for_each(range(9), work, gate)
    assert sorted(cleaned) == [0, 2, 3, 4]
    holders = Holders(gate)
    await holders.arrive(four=4, fifth=1)
    assert holders.inside == ["four", "fifth"]


@on_a_loop
async def test_an_error_of_the_items_themselves_cancels_the_work():
    cancelled = []

    def items():
        yield from range(2)
        raise OSError("unreadable")

    async def work(number):
        if number == 0:
            return  # This makes room for a third item.
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(number)

    with pytest.raises(OSError, match="unreadable"):
        await for_each(items(), work, 2)
    assert cancelled == [1]
