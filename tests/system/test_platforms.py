"""Other processors and systems, from the values that their documentation gives."""

import socket
import struct
import sys

import pytest

from inferry.system import cores, process


def linux(root, siblings, atoms="", capacities=()):
    for cpu, text in enumerate(siblings):
        folder = root / f"system/cpu/cpu{cpu}"
        (folder / "topology").mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(text + "\n")
        if capacities:
            (folder / "cpu_capacity").write_text(f"{capacities[cpu]}\n")
    if atoms:
        (root / "cpu_atom").mkdir()
        (root / "cpu_atom/cpus").write_text(atoms + "\n")
    return root


def hybrid(performance, efficient):
    """Intel numbers the two threads of each performance core first."""
    pairs = [f"{cpu - cpu % 2}-{cpu - cpu % 2 + 1}" for cpu in range(2 * performance)]
    total = len(pairs) + efficient
    return [*pairs, *map(str, range(len(pairs), total))], f"{len(pairs)}-{total - 1}"


@pytest.mark.parametrize(
    ("machine", "allowed", "threads"),
    [
        (hybrid(8, 16), range(32), 8),
        (hybrid(2, 8), range(12), 4),  # Two threads would leave most of it unused.
        (hybrid(8, 16), range(16, 32), 16),
        (hybrid(8, 16), range(4), 2),  # Both threads of two cores.
        ((["0,2", "1,3", "0,2", "1,3"],), range(4), 2),
        ((list("01234567"), "", [414] * 4 + [1024] * 4), range(8), 4),
        ((list("01234567"), "", [870] * 7 + [1024]), range(8), 8),
        (([],), range(6), 6),  # A sandbox with no /sys.
    ],
)
def test_threads_on_linux(tmp_path, machine, allowed, threads):
    assert cores.linux_cores(linux(tmp_path, *machine), allowed).threads == threads


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ({"Performance": 4, "Efficiency": 6}, 4),
        ({"Performance": 12, "Efficiency": 4}, 12),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Standard": 8}, 8),
        ({}, 0),  # Before macOS 12, where psutil's count is used.
    ],
)
def test_threads_on_macos(levels, threads):
    values = {"hw.nperflevels": struct.pack("<i", len(levels))}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = struct.pack("<i", count)
    assert cores.apple_cores(lambda name: values.get(name, b"")).threads == threads


def test_threads_on_windows():
    def cpu_set(processor, core, efficiency_class):
        fields = (256 + processor, 0, processor, core, 0, 0, efficiency_class)
        return struct.pack("<IIIHBBBBB13x", 32, 0, *fields)

    fast = [cpu_set(cpu, cpu - cpu % 2, 1) for cpu in range(12)]
    slow = [cpu_set(cpu, cpu, 0) for cpu in range(12, 20)]
    assert cores.windows_cores(b"".join(fast + slow)) == (14, 8)
    assert cores.windows_cores(b"".join(slow)).threads == 8


def test_a_windows_venv_starts_python_itself_and_not_its_launcher(monkeypatch):
    launcher, python = r"C:\app\.venv\Scripts\python.exe", r"C:\Python312\python.exe"
    monkeypatch.setattr(sys, "executable", launcher)
    monkeypatch.setattr(sys, "_base_executable", python)
    assert process._interpreter("win32") == (python, {"__PYVENV_LAUNCHER__": launcher})
    assert process._interpreter("linux") == (launcher, {})
    monkeypatch.setattr(sys, "executable", python)
    assert process._interpreter("win32") == (python, {})


def test_a_socket_pair_made_of_tcp_sends_small_messages_at_once():
    with socket.socket() as end:
        process._send_at_once(end)
        assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_crash_on_windows_is_named_in_hex():
    assert process.describe_exit(3221225477) == "exited with status 0xC0000005"
