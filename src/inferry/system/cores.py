"""How many cores are worth a thread: one for each physical core, but none for a slow one."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import psutil

# A step waits for its slowest task, so efficiency cores help only where there are few others.
FEWEST_THREADS = 4

# The start of Windows' SYSTEM_CPU_SET_INFORMATION: size, type, group, core, efficiency class.
_CPU_SET = struct.Struct("<II4xHxB2xB")


class Cores(NamedTuple):
    """A number of physical cores, and how many of them are efficiency cores."""

    total: int
    efficient: int = 0

    @property
    def threads(self) -> int:
        return max(self.total - self.efficient, min(self.total, FEWEST_THREADS))


def worthwhile_threads(root: Path) -> int:
    """It keeps within the affinity mask. Linux's files are read from below `root`."""
    allowed = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []
    if sys.platform == "darwin":
        cores = apple_cores(_sysctl)
    elif sys.platform == "win32":
        cores = windows_cores(_cpu_sets())
    else:
        cores = linux_cores(root / "sys/devices", allowed)
    threads = cores.threads or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(threads, len(allowed)) if allowed else threads


def linux_cores(devices: Path, allowed: Collection[int]) -> Cores:
    """Intel's efficiency cores are listed as Atoms, and Arm's have a low capacity."""
    atoms = _cpu_list(_read(devices / "cpu_atom/cpus"))
    capacities = {}  # By the first processor of each core, since its threads share that.
    for cpu in allowed:
        folder = devices / f"system/cpu/cpu{cpu}"
        siblings = _cpu_list(_read(folder / "topology/thread_siblings_list"))
        capacities[min(siblings, default=cpu)] = int(_read(folder / "cpu_capacity") or 0)
    highest = max(capacities.values(), default=0)
    efficient = [cpu for cpu, each in capacities.items() if cpu in atoms or each < highest / 2]
    if len(efficient) == len(capacities):  # The mask allows no others, so all are equal.
        return Cores(len(capacities))
    return Cores(len(capacities), len(efficient))


def apple_cores(sysctl: Callable[[str], bytes]) -> Cores:
    """macOS has a numbered level for each kind of core, with the fastest first."""
    total = efficient = 0
    for level in range(int.from_bytes(sysctl("hw.nperflevels"), "little")):
        count = int.from_bytes(sysctl(f"hw.perflevel{level}.physicalcpu"), "little")
        total += count
        if level > 0 and not sysctl(f"hw.perflevel{level}.name").startswith(b"Performance"):
            efficient += count
    return Cores(total, efficient)


def windows_cores(cpu_sets: bytes) -> Cores:
    """Windows has a record for each processor. The fastest cores have the highest class."""
    classes = {}
    offset = 0
    while offset + _CPU_SET.size <= len(cpu_sets):
        size, kind, group, core, efficiency_class = _CPU_SET.unpack_from(cpu_sets, offset)
        if kind == 0:  # Its documentation says to skip any other.
            classes[group, core] = efficiency_class
        offset += max(size, _CPU_SET.size)
    highest = max(classes.values(), default=0)
    return Cores(len(classes), len([each for each in classes.values() if each < highest]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> set[int]:
    """The numbers in a list such as `0-3,8`."""
    cpus: set[int] = set()
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


if sys.platform == "darwin":

    def _sysctl(name: str) -> bytes:
        """Empty for a name that this version of macOS lacks."""
        value = ctypes.create_string_buffer(64)
        size = ctypes.c_size_t(len(value))
        failed = ctypes.CDLL(None).sysctlbyname(
            name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return b"" if failed else value.raw[: size.value]


if sys.platform == "win32":

    def _cpu_sets() -> bytes:
        ask = ctypes.windll.kernel32.GetSystemCpuSetInformation
        size = ctypes.c_ulong()
        ask(None, 0, ctypes.byref(size), None, 0)  # This only gives the size.
        records = ctypes.create_string_buffer(size.value)
        return records.raw if ask(records, size, ctypes.byref(size), None, 0) else b""
