"""Records the installed release: `python -m tests.promises.record`. See docs/compatibility.md."""

import os
import sys

import inferry
from tests.promises.command_surface import COMMAND, command_surface
from tests.promises.http_surface import http_surface
from tests.promises.python_surface import python_surface
from tests.promises.releases import RECORDINGS
from tests.promises.surface import write_surface
from tests.support.server import serve


def record_surface(folder):
    write_surface(folder / "python.json", python_surface())
    write_surface(folder / "commands.json", command_surface())
    with serve(command=COMMAND) as server:
        write_surface(folder / "http.json", http_surface(server))


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder = RECORDINGS / inferry.__version__
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is recorded only once")
    folder.mkdir(parents=True)
    record_surface(folder)


if __name__ == "__main__":
    main()
