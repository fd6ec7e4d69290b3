"""The lines that the user has typed, which are kept from one chat to the next."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit.history import History

from inferry.cli import terminal
from inferry.system.files import printable, replacing

FILE_NAME = "chat-history-v1.jsonl"
LARGEST_FILE = 2**20  # Past this many bytes, the next chat keeps only the newest half of them.


class PrivateHistory(History):
    """A file that only its owner can read, with a JSON string on each line.

    Several chats may append to it at once. A chat works without it if it cannot be written.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / FILE_NAME
        self._has_failed = False

    def load_history_strings(self) -> Iterator[str]:
        """Gives the newest first."""
        try:
            data = self._path.read_bytes()
            if len(data) > LARGEST_FILE:
                data = data[-LARGEST_FILE // 2 :].partition(b"\n")[2]
                with replacing(self._path) as file:
                    file.write(data)
        except OSError:
            return  # There is none yet. Any other cause is reported when a line is stored.
        for line in reversed(data.splitlines()):
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # A chat was killed while it wrote this line.
            if isinstance(entry, str):
                yield entry

    def store_string(self, string: str) -> None:
        if self._has_failed:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            with os.fdopen(descriptor, "ab") as file:
                file.write(json.dumps(string).encode() + b"\n")
        except OSError as error:
            self._has_failed = True
            terminal.note(f"\ninferry: cannot keep {printable(self._path)}: {error.strerror}")
