"""Runs the programs that `make test-clients` installs from npm, cut off from the user's world."""

import contextlib
import select
import shutil
import socket
import subprocess
from pathlib import Path

PACKAGES = Path(__file__).parents[2] / "build" / "npm" / "node_modules"
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


@contextlib.contextmanager
def no_outside_traffic():
    """Gives variables that send all but loopback to a proxy, whose use fails the test."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        yield dict.fromkeys(PROXY_VARIABLES, url) | {"NO_PROXY": "127.0.0.1"}
        waiting, _, _ = select.select([proxy], [], [], 0)
        assert not waiting, f"the client asked for {proxy.accept()[0].recv(200)}"


def run_node(script, *arguments, home, folder, **variables):
    """Its environment has only its home, the system's programs, that proxy and `variables`."""
    with no_outside_traffic() as proxies:
        return subprocess.run(
            [shutil.which("node"), script, *map(str, arguments)],
            env={"HOME": str(home), "PATH": "/usr/bin:/bin"} | proxies | variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
