"""Starting a child process that shares a socket pair with its parent."""

import os
import signal
import socket
import subprocess
import sys
import weakref

ENVIRONMENT = {
    # Our own pool is the only one that should take cores.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc otherwise gives each thread a heap, which it never hands back.
    "MALLOC_ARENA_MAX": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

_parent_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_parent_ends() -> None:
    # A child exits when its socket closes, which a copy in a forked process would prevent.
    for end in _parent_ends:
        end.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_parent_ends)


def _module_search_path(module: str) -> str:
    """The child finds the packages that we do, but not files beside a script that shadow them."""
    paths = sys.path if sys.flags.safe_path else sys.path[1:]
    package = sys.modules[module.partition(".")[0]]
    package_parent = os.path.dirname(package.__path__[0])  # noqa: PTH120
    return os.pathsep.join([*filter(None, map(str, paths)), package_parent])


def _interpreter(platform: str) -> tuple[str, dict[str, str]]:
    """The program to start, and what it needs in its environment.

    In a virtual environment on Windows, `sys.executable` is a launcher that starts Python as a
    further process. A socket is shared with one process id, so we start that Python ourselves and
    tell it of the environment, as multiprocessing does.
    """
    base: str = getattr(sys, "_base_executable", sys.executable)
    if platform == "win32" and os.path.normcase(base) != os.path.normcase(sys.executable):
        return base, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}


def _send_at_once(end: socket.socket) -> None:
    """On Windows a socket pair is a TCP connection, which would hold small messages back."""
    if end.family in (socket.AF_INET, socket.AF_INET6):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def start_child(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs a module, which calls `connect_to_parent`. Ctrl-C in a terminal does not reach it."""
    ours, theirs = socket.socketpair()
    _parent_ends.add(ours)
    _send_at_once(ours)
    _send_at_once(theirs)
    python, python_env = _interpreter(sys.platform)
    command = [python, "-P", "-m", module]
    env = {**os.environ, **ENVIRONMENT, **python_env, "PYTHONPATH": _module_search_path(module)}
    with theirs:
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP
            child = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, creationflags=flags)
            with child.stdin as pipe:
                pipe.write(theirs.share(child.pid))
        else:
            child = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=2, env=env, start_new_session=True
            )
    return child, ours


def connect_to_parent() -> socket.socket:
    """In a child of `start_child`, gives its end of the socket pair."""
    # A service manager signals every process of a service, and the parent decides who ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "win32":
        connection = socket.fromshare(sys.stdin.buffer.read())
    else:
        connection = socket.socket(fileno=os.dup(0))
    connection.setblocking(True)
    return connection


def describe_exit(status: int) -> str:
    if -status in set(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    if status > 255:  # Windows reports a crash as a code that is known in hex, such as C0000005.
        return f"exited with status 0x{status:08X}"
    return f"exited with status {status}"


def reap(child: subprocess.Popen[bytes]) -> int:
    """The status of a child whose socket has closed. It gets a moment to exit in its own way."""
    try:
        return child.wait(2)
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait()


def input_is_waiting() -> bool:
    """Whether a pipe or a file on standard input has something to read now."""
    if sys.platform == "win32" or not sys.stdin or sys.stdin.isatty():
        return False
    import fcntl
    import termios

    try:
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except (OSError, ValueError):
        return False
