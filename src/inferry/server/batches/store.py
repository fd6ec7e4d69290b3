"""The state folder: `state.sqlite`, whose `user_version` is the format's, and `files/`.

A file is whole on disk before the database names it, and is forgotten before it is deleted. So a
kill leaves at most a stray file, which the next opening removes.

On a full disk the database's file may fall behind, and a kill then loses its latest changes. The
folder itself says what matters of them, in ways that need no room: a deleted file is gone, a
cancelled batch has an empty mark, and a batch's results have a name that follows from its id.
"""

import contextlib
import re
import secrets
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from inferry.core.errors import BusyError, InferryError, InvalidRequestError, StorageError
from inferry.core.limits import Limits
from inferry.protocols.errors import HttpError
from inferry.server.batches.database import Change, Database
from inferry.server.batches.records import ENDED, Batch, BatchTerms, File, now
from inferry.system.files import locked, printable

R = TypeVar("R", File, Batch)

OUTPUTS = 2  # Of a batch: its results, and its errors.
SCHEMA_VERSION = 2  # It has the tables of 1. A batch's record may have a deadline, or be expired.
DATABASE = "state.sqlite"
_SET_VERSION = Change(f"PRAGMA user_version = {SCHEMA_VERSION}")
_SCHEMA = [
    Change(
        "CREATE TABLE files (number INTEGER PRIMARY KEY, id TEXT UNIQUE, record TEXT, "
        "purpose TEXT, bytes INTEGER, expires_at INTEGER)"
    ),
    Change(
        "CREATE TABLE batches (number INTEGER PRIMARY KEY, id TEXT UNIQUE, record TEXT, "
        "ended INTEGER, input_file_id TEXT, terms TEXT)"
    ),
]
_TABLES = {File: ("files", "file"), Batch: ("batches", "batch")}
_OWN_NAME = re.compile(r"\.?(file-|batch_)[0-9a-f]{24}.*")
_CANCEL_MARK = ".cancelled"
_IN_USE = "id IN (SELECT input_file_id FROM batches WHERE NOT ended)"


def new_file_id() -> str:
    return f"file-{secrets.token_hex(12)}"


def output_file_id(batch_id: str) -> str:
    return batch_id.replace("batch_", "file-")


def _is_upload(own_id: str) -> bool:
    return own_id.startswith("file-")


class PageQuery(NamedTuple):
    """Which page of a list of files or batches is asked for."""

    limit: int
    after: str | None = None
    newest_first: bool = True
    purpose: str | None = None


class Store:
    """The stored files and batches, and their quota.

    One server at a time has it open, and uses it from one thread.
    """

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._files = folder / "files"
        self._limits = limits
        self._working: dict[str, int] = {}  # The sizes of uploads and outputs that are under way.
        name = printable(folder)
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._files.mkdir(0o700, exist_ok=True)
                stack.enter_context(locked(folder / "lock", name))
                self._database = Database(folder / DATABASE)
                stack.callback(self._database.close)
                self._prepare(name)
            except BusyError:
                raise BusyError(
                    f"another server keeps its batches in {name}; give each its own --state-dir"
                ) from None
            except (OSError, sqlite3.Error, InvalidRequestError, StorageError) as error:
                raise InferryError(f"cannot keep batches in {name}: {error}") from None
            self.close = stack.pop_all().close

    @staticmethod
    def exists_in(folder: Path) -> bool:
        with contextlib.suppress(OSError):
            return (folder / DATABASE).exists()
        return False

    @staticmethod
    def peek_at_unfinished(folder: Path) -> list[BatchTerms]:
        """The terms of the unfinished batches. It takes no lock that another server would meet."""
        address = f"{(folder / DATABASE).absolute().as_uri()}?mode=rw"  # It creates nothing.
        try:
            with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                found = database.execute("SELECT terms FROM batches WHERE NOT ended").fetchall()
            return [msgspec.json.decode(terms, type=BatchTerms) for (terms,) in found]
        except (sqlite3.Error, msgspec.DecodeError):
            return []

    def _prepare(self, name: str) -> None:
        version = self._value("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise InferryError(
                f"the batches in {name} have the version {version}, and this release reads "
                f"{SCHEMA_VERSION}; use the newer release, or another --state-dir"
            )
        if not version:
            if any(self._files.iterdir()):  # They would be taken for strays.
                raise InferryError(
                    f"{name} has files and no database; restore it, or empty the folder"
                )
            self._database.write(*_SCHEMA, _SET_VERSION)
        elif version < SCHEMA_VERSION:
            self._database.write_even_if_full(_SET_VERSION)
        for batch, _ in self.unfinished():
            self._recover(batch)
        query = "SELECT id FROM files UNION SELECT id FROM batches WHERE NOT ended"
        known = {own_id for (own_id,) in self._database.query(query)}
        present = {path.name for path in self._files.iterdir()}
        for name in present:
            is_known = name.removesuffix(_CANCEL_MARK) in known
            if _OWN_NAME.fullmatch(name) and not is_known:
                self.path(name).unlink()
        stored = self._database.query("SELECT id FROM files")
        self._delete([file_id for (file_id,) in stored if file_id not in present])

    def _recover(self, batch: Batch) -> None:
        """Reads from the folder what the database did not get to know of an unfinished batch."""
        records = self.path(batch.id)
        output = self.path(output_file_id(batch.id))
        if output.exists() and not records.exists():
            output.rename(records)
        if self.path(batch.id + _CANCEL_MARK).exists() and batch.status != "cancelling":
            batch.move_to("cancelling")
            self.save(batch)

    @property
    def is_behind(self) -> bool:
        return self._database.is_behind

    def catch_up(self) -> None:
        """Stores the changes that a full disk has held back, if there is room now."""
        with contextlib.suppress(sqlite3.OperationalError):
            self._database.catch_up()

    def path(self, own_id: str) -> Path:
        """A file's content, or an unfinished batch's records. Only we choose ids."""
        return self._files / own_id

    def get(self, kind: type[R], own_id: str) -> R:
        return msgspec.json.decode(self._field(kind, "record", own_id), type=kind)

    def page(self, kind: type[R], page: PageQuery) -> list[R]:
        """A page of records, with one more than its limit if there are more."""
        sign, order = ("<", "DESC") if page.newest_first else (">", "ASC")
        start = self._field(kind, "number", page.after) if page.after else None
        narrow = "AND purpose = :purpose" if page.purpose else ""
        found = self._database.query(
            f"SELECT record FROM {_TABLES[kind][0]} WHERE (:start IS NULL OR number {sign} :start) "
            f"{narrow} ORDER BY number {order} LIMIT :limit + 1",
            page._asdict() | {"start": start},
        )
        return [msgspec.json.decode(record, type=kind) for (record,) in found]

    def unfinished(self) -> list[tuple[Batch, BatchTerms]]:
        query = "SELECT record, terms FROM batches WHERE NOT ended ORDER BY number"
        return [
            (msgspec.json.decode(record, type=Batch), msgspec.json.decode(terms, type=BatchTerms))
            for record, terms in self._database.query(query)
        ]

    def add_file(self, file: File) -> None:
        self.release(file.id)
        self.check_room(1)
        self._database.write(_insertion(file))
        self._measure()

    def delete_file(self, file_id: str) -> None:
        if self._field(File, _IN_USE, file_id):
            raise BusyError(f"an unfinished batch reads {file_id}; wait for it, or cancel it")
        self._delete([file_id])

    def delete_expired(self) -> None:
        query = f"SELECT id FROM files WHERE expires_at <= ? AND NOT {_IN_USE}"
        expired = [file_id for (file_id,) in self._database.query(query, (now(),))]
        if expired:
            self._delete(expired)

    def add_batch(self, batch: Batch, terms: BatchTerms) -> None:
        """Stores a batch, and forgets the oldest ended ones past the limit. Their files stay."""
        self.check_room(OUTPUTS)
        self._database.write(
            Change(
                "INSERT INTO batches VALUES (NULL, ?, ?, 0, ?, ?)",
                (batch.id, _text(batch), batch.input_file_id, _text(terms)),
            ),
            Change(
                "DELETE FROM batches WHERE ended AND number <= last_insert_rowid() - ?",
                (self._limits.stored_files,),
            ),
        )

    def delete_batch(self, batch_id: str) -> None:
        """Forgets an ended batch. Its files stay."""
        if not self._field(Batch, "ended", batch_id):
            raise BusyError(f"{batch_id} is unfinished; wait for it, or cancel it")
        self._database.write_even_if_full(Change("DELETE FROM batches WHERE id = ?", (batch_id,)))

    def save(self, batch: Batch, outputs: Iterable[File] = ()) -> None:
        """A full disk does not stop it."""
        ended = batch.status in ENDED
        update = Change(
            "UPDATE batches SET record = ?, ended = ? WHERE id = ?", (_text(batch), ended, batch.id)
        )
        self._database.write_even_if_full(*map(_insertion, outputs), update)
        if batch.status == "cancelling" and self.is_behind:
            with contextlib.suppress(OSError):
                self.path(batch.id + _CANCEL_MARK).touch()
        if ended:
            self._measure()

    def check_room(self, files: int) -> None:
        """Raises if so many more files have no room. Each unfinished batch keeps two places."""
        count = self._value("SELECT count(*) FROM files") + files
        count += OUTPUTS * self._value("SELECT count(*) FROM batches WHERE NOT ended")
        self._limits.enforce("stored_files", count, "the store", "files with those to come")
        self._check_bytes(sum(self._working.values()) + 1)

    def claim(self, own_id: str, size: int) -> None:
        """Counts a growing file toward the quota, until it is released.

        An upload may yet be refused, so it does not count against a batch.
        """
        self._working[own_id] = size
        counted = self._working
        if not _is_upload(own_id):
            counted = {each: size for each, size in counted.items() if not _is_upload(each)}
        self._check_bytes(sum(counted.values()))

    def _check_bytes(self, more: int) -> None:
        self._limits.enforce("stored_bytes", self._stored + more, "the store", "bytes with this")

    def release(self, own_id: str) -> None:
        self._working.pop(own_id, None)

    def _measure(self) -> None:
        self._stored: int = self._value("SELECT coalesce(sum(bytes), 0) FROM files")

    def _delete(self, file_ids: list[str]) -> None:
        deletions = [Change("DELETE FROM files WHERE id = ?", (each,)) for each in file_ids]
        self._database.write_even_if_full(*deletions)
        for file_id in file_ids:
            with contextlib.suppress(OSError):  # Windows keeps a file that is being read.
                self.path(file_id).unlink()
        self.catch_up()  # That may have made room.
        self._measure()

    def _field(self, kind: type[R], field: str, own_id: str) -> Any:
        table, name = _TABLES[kind]
        found = self._value(f"SELECT {field} FROM {table} WHERE id = ?", own_id)
        if found is None:
            raise HttpError(404, f"{name}_not_found", f"there is no {name} {own_id[:200]!r}")
        return found

    def _value(self, query: str, *values: object) -> Any:
        rows = self._database.query(query, values)
        return rows[0][0] if rows else None


def _insertion(file: File) -> Change:
    values = (file.id, _text(file), file.purpose, file.bytes, file.expires_at)
    return Change("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?)", values)


def _text(record: object) -> str:
    return msgspec.json.encode(record).decode()
