"""What the kernels can do on this machine."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from inferry import _native
from inferry.core import checks
from inferry.core.results import Cost
from inferry.system import memory


def fastest() -> str:
    """The processor's fastest instruction set, whatever INFERRY_ISA says.

    It packs all weights, so that forcing another instruction set changes none of them.
    """
    return _native.instruction_sets()[0]


def instruction_set() -> str:
    """The fastest that the processor has, unless INFERRY_ISA forces another."""
    usable = _native.instruction_sets()
    return checks.one_of("INFERRY_ISA", os.environ.get("INFERRY_ISA") or usable[0], usable)


def read_bandwidth(threads: int, size: int = 2**30) -> float:
    """Bytes a second that this many threads read from `size` bytes: the median of nine passes."""
    row_bytes = 2**20
    data = np.frombuffer(memory.allocate(-(-size // row_bytes) * row_bytes), np.float32)
    data.fill(1)
    pool = _native.Pool(threads)
    kernels = fastest()
    rows = data.reshape(-1, row_bytes // data.itemsize)
    return data.nbytes / _median_seconds(lambda: _native.read_memory(kernels, pool, rows))


def _median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Peaks(NamedTuple):
    """The most that this machine can read and multiply in a second."""

    bytes: float
    byte_products: float
    float_products: float

    @classmethod
    def measure(cls, threads: int, size: int = 2**30) -> "Peaks":
        pool = _native.Pool(threads)
        kernels = instruction_set()

        def rate(of_bytes: bool) -> float:
            spin = partial(_native.spin, kernels, pool, of_bytes, 16 * threads, 100_000)
            return spin() / _median_seconds(spin)

        return cls(read_bandwidth(threads, size), rate(of_bytes=True), rate(of_bytes=False))

    def limit(self, cost: Cost) -> tuple[str, float] | None:
        """What bounds an op, and the share of that bound which it reached."""
        reading = cost.bytes / self.bytes
        computing = (
            cost.byte_products / self.byte_products + cost.float_products / self.float_products
        )
        if not (cost.seconds and (reading or computing)):
            return None
        if reading > computing:
            return "memory", reading / cost.seconds
        return "arithmetic", computing / cost.seconds
