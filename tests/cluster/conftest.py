import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from inferry.cluster import head

# Ray takes half a minute to be sure that a node is dead.
HASTY = {"RAY_health_check_period_ms": "200", "RAY_health_check_initial_delay_ms": "0"}


class Node:
    def __init__(self, *arguments, env):
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("node.py"), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=env,
        )
        self.said = self.process.stdout.readline().strip()
        assert self.said, "the node did not start"

    def processes(self, mark=""):
        found = []
        for each in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if mark in " ".join(each.cmdline()):
                    found.append(each)
        return found

    def kill(self):
        for each in [*self.processes(), self.process]:
            with contextlib.suppress(psutil.Error):
                each.kill()

    def close(self):
        self.process.communicate()


class Cluster:
    def __init__(self, stack):
        self._stack, self._folder = stack, head.make_folder()
        stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self.env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.head = self.add()
        self.address = self.head.said

    def add(self):
        joining = [self.address] if hasattr(self, "address") else []
        node = Node(self._folder, *joining, env=self.env | HASTY)
        self._stack.callback(node.close)
        return node


@pytest.fixture(scope="module")
def cluster():
    """A head with one CPU. A test adds the nodes that it kills."""
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)
