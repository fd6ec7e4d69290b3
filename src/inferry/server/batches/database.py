"""The state folder's database, which goes on working when its disk is full."""

import logging
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

log = logging.getLogger("inferry")


class Change(NamedTuple):
    """One SQL statement, with its values."""

    statement: str
    values: Sequence[object] = ()


class Database:
    """An SQLite file, with a copy in memory that answers every query.

    Even a deletion needs room for SQLite's journal. So a change that must not be refused is made in
    memory alone if the disk refuses it, and the file catches up once there is room.
    """

    def __init__(self, path: Path) -> None:
        self.is_behind = False  # Whether the file lacks some changes.
        self._file = sqlite3.connect(path)
        self._memory = sqlite3.connect(":memory:")
        try:
            self._file.backup(self._memory)
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()
        self._memory.close()

    def query(self, query: str, values: Sequence[object] | dict[str, Any] = ()) -> list[Any]:
        return self._memory.execute(query, values).fetchall()

    def write(self, *changes: Change) -> None:
        """Makes all the changes on the disk, or raises and makes none."""
        self.catch_up()
        _apply(self._file, changes)
        _apply(self._memory, changes)

    def write_even_if_full(self, *changes: Change) -> None:
        try:
            self.write(*changes)
        except sqlite3.OperationalError as error:
            if not self.is_behind:
                log.warning("changes to files and batches stay in memory for now: %s", error)
            self.is_behind = True
            _apply(self._memory, changes)

    def catch_up(self) -> None:
        """It is one transaction, so a failure leaves the file as it was."""
        if self.is_behind:
            self._memory.backup(self._file)
            self.is_behind = False
            log.info("files and batches are on the disk again")


def _apply(connection: sqlite3.Connection, changes: Sequence[Change]) -> None:
    with connection:
        connection.execute("BEGIN")
        for change in changes:
            connection.execute(*change)
