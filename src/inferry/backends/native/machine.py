"""What the kernels can do on this machine."""

import os
import time

import numpy as np

from inferry import _native
from inferry.core import checks, memory


def instruction_set() -> str:
    """The fastest that the processor has, unless INFERRY_ISA forces another."""
    usable = _native.instruction_sets()
    return checks.one_of("INFERRY_ISA", os.environ.get("INFERRY_ISA") or usable[0], usable)


def read_bandwidth(threads: int, size: int = 2**30) -> float:
    """Bytes a second that this many threads read from `size` bytes: the best of five passes."""
    row_bytes = 2**20
    data = np.frombuffer(memory.allocate(-(-size // row_bytes) * row_bytes), np.float32)
    data.fill(1)
    pool, fastest = _native.Pool(threads), _native.instruction_sets()[0]
    times = []
    for _ in range(5):
        start = time.perf_counter()
        _native.read_memory(fastest, pool, data.reshape(-1, row_bytes // data.itemsize))
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)
