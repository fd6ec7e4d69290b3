"""The rows of one run and which of them are done, in a temporary database: so memory is flat."""

import json
import sqlite3
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from inferry.batch_files.records import Row, custom_id_of, read_row, record_id
from inferry.core.errors import Failure, InvalidRequestError
from inferry.core.limits import Limits
from inferry.system.jsonl import read_lines

# From a row's `model` to all else that shapes its result.
Identify = Callable[[str | None], str]

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -256;
CREATE TABLE rows (
  line INTEGER PRIMARY KEY, key TEXT UNIQUE, id TEXT, custom_id TEXT, size INTEGER, model TEXT,
  done INTEGER DEFAULT 0);
CREATE INDEX by_model ON rows (model, line);
CREATE TABLE bodies (line INTEGER PRIMARY KEY, url TEXT, body BLOB);
"""


class DuplicateIdError(InvalidRequestError):
    code = "duplicate_custom_id"
    line: int | None = None


class Entry(NamedTuple):
    line: int
    id: str  # Its record's.
    custom_id: str | int | None
    size: int


class Ledger:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self.rows = 0

    def close(self) -> None:
        self._database.close()

    def fill(
        self, stream: BinaryIO, name: str, limits: Limits, identify: Identify, endpoint: str | None
    ) -> Generator[None, None, None]:
        """A step a row. Refuses a file with an id twice, or with no sound row."""
        sound, first_error = False, None
        for line in read_lines(stream, limits):
            custom_id, model = custom_id_of(line), None
            try:
                url, body = read_row(line, endpoint)
                model = body.get("model") if isinstance(body.get("model"), str) else None
                own_id = record_id(_key(custom_id), url, body, identify(model or None))
                data, sound = json.dumps(body).encode(), True
            except InvalidRequestError as error:
                first_error = first_error or error
                url, data = "", msgspec.json.encode(Failure.of(error))
                own_id = record_id(line.number)
            values = (line.number, _key(custom_id), own_id, json.dumps(custom_id), len(data), model)
            try:
                self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, 0)", values)
            except sqlite3.IntegrityError:
                raise self._duplicate(name, line.number, custom_id) from None
            self._database.execute("INSERT INTO bodies VALUES (?, ?, ?)", (line.number, url, data))
            self.rows += 1
            yield
        if not sound:
            cause = f"no row that can run: {first_error}" if first_error else "no rows"
            raise InvalidRequestError(f"{name} has {cause}")

    def _duplicate(self, name: str, line: int, custom_id: object) -> DuplicateIdError:
        (first,) = self._one("SELECT line FROM rows WHERE key = ?", _key(custom_id))
        error = DuplicateIdError(
            f"lines {first} and {line} of {name} have the same custom_id, {custom_id!r:.200}; "
            "give each row its own",
            param="custom_id",
        )
        error.line = line
        return error

    def match(self, record: dict[str, Any]) -> Literal["done", "outdated", "void", "other"]:
        """What an earlier run's record is to this one. Each row takes only one as done."""
        found = self._one(
            "SELECT line, id, done FROM rows WHERE key = ?", _key(record.get("custom_id"))
        )
        if record.get("error") and (found or record.get("custom_id") is None):
            return "void"
        if found is None:
            return "other"
        line, own_id, done = found
        if done or own_id != record["id"]:
            return "outdated"
        self._database.execute("UPDATE rows SET done = 1 WHERE line = ?", (line,))
        return "done"

    def forget_matches(self) -> None:
        self._database.execute("UPDATE rows SET done = 0")

    def unfinished(self) -> Iterator[Entry]:
        """A model at a time, which keeps its batches full, and loads it once."""
        query = "SELECT line, id, custom_id, size FROM rows WHERE NOT done ORDER BY model, line"
        for line, own_id, custom_id, size in self._database.execute(query):
            yield Entry(line, own_id, json.loads(custom_id), size)

    def row(self, entry: Entry) -> Row | Failure:
        row = Row(*self._one("SELECT url, body FROM bodies WHERE line = ?", entry.line))
        return row if row.url else msgspec.json.decode(row.body, type=Failure)

    def _one(self, query: str, value: object) -> Any:
        return self._database.execute(query, (value,)).fetchone()


def _key(custom_id: object) -> str | None:
    return None if custom_id is None else str(custom_id)
