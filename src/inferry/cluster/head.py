"""A child process that holds a Ray of one node, and removes it however its parent ends."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from inferry.core.errors import Failure
from inferry.system import host
from inferry.system.channel import Channel
from inferry.system.process import connect_to_parent

# Ray reads these as it is imported.
PRIVATE_ENV = {
    # Despite its name, on any system: Ray listens on loopback, and does not look for its own
    # address with a socket that is aimed at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # It would upload the working folder.
}
LEAN_ENV = {
    "RAY_enable_worker_prestart": "0",  # Each of these starts an idle Python for every core.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Sessions keep to their own budgets.
}
NO_TPU = {"TPU": 0}  # If Ray finds one, it asks the cloud's metadata service about it.
OBJECT_STORE_BYTES = 2**29  # For what is in flight. More would spill to disk.
LONGEST_TEMPORARY_FOLDER = 16  # The path of a socket within it must stay below 104 bytes.


def start_ray(folder: str, cpus: int) -> str:
    """Starts a Ray of one node, and returns its address."""
    os.environ.update(PRIVATE_ENV | LEAN_ENV)
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage reporting off, this server asks three clouds' metadata
    # services where it is. No setting leaves it out, and actors do not need it.
    with mock.patch.object(Node, "start_api_server"):
        context = ray.init(
            "local",
            num_cpus=cpus,
            resources=NO_TPU,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
    return str(context.address_info["gcs_address"])


def make_folder() -> str:
    """Makes a folder for Ray's sockets and logs."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    is_too_long = len(parent) > LONGEST_TEMPORARY_FOLDER and "RAY_TMPDIR" not in os.environ
    if is_too_long and sys.platform != "win32":
        parent = "/tmp"
    return tempfile.mkdtemp(prefix="ray", dir=parent)


def kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), 5)


def main() -> None:
    channel = Channel(connect_to_parent())
    folder = None
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    try:
        try:
            folder = make_folder()
            channel.send(start_ray(folder, host.usable_cores()))
        except Exception as error:
            channel.send(Failure.of(error))
        for _ in channel.receive(None):  # It ends when the parent hangs up, or dies.
            pass
    finally:
        kill_descendants()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # Ray's own handler would wait for what is gone.


if __name__ == "__main__":
    main()
