"""This machine's cores, memory and folders."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

from inferry.core.paths import expand_home
from inferry.system import cores


def cache_folder() -> Path:
    chosen = os.environ.get("INFERRY_CACHE")
    return expand_home(chosen) if chosen else platformdirs.user_cache_path("inferry")


def state_folder() -> Path:
    """Where the server keeps what cannot be made again, unlike the contents of the cache."""
    chosen = os.environ.get("INFERRY_STATE")
    return expand_home(chosen) if chosen else platformdirs.user_state_path("inferry") / "server"


def chat_folder() -> Path:
    """Where the terminal chat keeps its history."""
    chosen = os.environ.get("INFERRY_STATE")
    return expand_home(chosen) if chosen else platformdirs.user_state_path("inferry")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount / folder


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that are worth a thread, within the affinity mask and the cgroup's quota."""
    counts = [cores.worthwhile_threads(root)]
    for group in _cgroups("cpu", root):
        fields = _read(group / "cpu.max").split()
        if not fields:  # Version 1 has a file for each.
            fields = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        if all(field.isdecimal() for field in fields):
            quota, period = fields
            counts.append(int(quota) // int(period))
    return max(1, min(counts))


def usable_memory(root: Path = Path("/")) -> int:
    """The lesser of the machine's memory and the cgroup's limit, in bytes."""
    sizes = [psutil.virtual_memory().total]
    for group in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):  # In version 2, and in version 1.
            limit = _read(group / name)
            if limit.isdecimal():
                sizes.append(int(limit))
    return min(sizes)


def _field(path: Path, name: str) -> str:
    """A value from a file of `name: value` lines, such as those in /proc."""
    for line in _read(path).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def processor_name() -> str:
    return _field(Path("/proc/cpuinfo"), "model name") or platform.processor() or platform.machine()


def raise_open_file_limit() -> int | None:
    """Raises the soft limit, since the usual 1,024 files are fewer than a full queue needs.

    Returns the limit, or None where there is none.
    """
    if sys.platform == "win32":
        return None
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS calls its hard limit infinite, and yet refuses more than this.
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # A sandbox or the kernel may allow less.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return None if soft == resource.RLIM_INFINITY else soft


def cap_own_memory(size: int) -> None:
    """Makes this process's allocations fail past `size` bytes. Only Linux enforces it."""
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = size if hard < 0 else min(size, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def process_memory(pid: int) -> tuple[int, int]:
    """Resident bytes, and their peak where the system keeps one. Zeros for a process that ended."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0, 0
    peak = getattr(memory, "peak_wset", 0)
    if sys.platform == "linux" and (field := _field(Path(f"/proc/{pid}/status"), "VmHWM")):
        peak = int(field.split()[0]) * 1024
    return memory.rss, max(peak, memory.rss)
