"""The rows of one run, and which of them are done."""

import json
import sqlite3
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from inferry.batch_files.records import canonical_json, custom_id_of, hash_texts, read_row, stamp_in
from inferry.core.errors import Failure, InvalidRequestError
from inferry.core.limits import Limits
from inferry.system.jsonl import Line, read_lines
from inferry.targets.identity import Stamp
from inferry.targets.records import Row

# Gives the identity of the model that a row names, as in `inferry.targets.identity`.
Identify = Callable[[str | None], str]

# What an earlier run's record is to this run:
# - done: the result of a row that is still the same;
# - outdated: the result of a row or a model that has changed since, or a second result of one row;
# - discard: an error or a torn line, whose row will run again;
# - unrelated: the record of a row that is no longer in the input.
Verdict = Literal["done", "outdated", "discard", "unrelated"]

# `key` is the custom id as text. A line that is no valid row has an empty `url`, and its `body`
# is the `Failure` that says why. `row_hash` is of the row alone, and `identity_hash` of the row
# with its model's identity.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -256;
CREATE TABLE rows (
  line INTEGER PRIMARY KEY, key TEXT UNIQUE, row_hash TEXT, identity_hash TEXT, custom_id TEXT,
  size INTEGER, model TEXT, done INTEGER DEFAULT 0);
CREATE INDEX by_model ON rows (model, line);
CREATE TABLE bodies (line INTEGER PRIMARY KEY, url TEXT, body BLOB);
"""


class DuplicateIdError(InvalidRequestError):
    code = "duplicate_custom_id"
    line: int | None = None


class LedgerEntry(NamedTuple):
    """A row without its body, which stays on disk until there is room to send it."""

    line: int
    row_hash: str
    identity_hash: str
    custom_id: str | int | None
    size: int  # Of the body, in bytes.
    model: str | None

    def stamp(self, fingerprints: Mapping[str | None, str | None]) -> Stamp:
        fingerprint = fingerprints.get(self.model)
        by_weights = fingerprint and hash_texts(json.dumps(self.row_hash), json.dumps(fingerprint))
        return Stamp(self.identity_hash, by_weights)


_ENTRY_COLUMNS = ", ".join(LedgerEntry._fields)


class Ledger:
    """A run's copy of its input, in a temporary database, so that memory stays flat.

    One thread at a time may use it. `fingerprints` must have those of `models` before any `match`.
    """

    def __init__(self, fingerprints: Mapping[str | None, str | None]) -> None:
        self._fingerprints = fingerprints
        self._replaced_models: set[str | None] = set()  # As far as the records so far have shown.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self.row_count = 0

    def close(self) -> None:
        self._database.close()

    def fill(
        self, stream: BinaryIO, name: str, limits: Limits, identify: Identify, endpoint: str | None
    ) -> Generator[None, None, None]:
        """Reads the input, and yields after each row.

        It refuses a file that has an id twice, or that has no valid row.
        """
        has_valid_row = False
        first_error = None
        for line in read_lines(stream, limits):
            model = None
            try:
                url, body = read_row(line, endpoint)
                if isinstance(body.get("model"), str):
                    model = body["model"] or None
                parts = [
                    json.dumps(_key(custom_id_of(line))),
                    json.dumps(url),
                    canonical_json(body),
                ]
                hashes = hash_texts(*parts), hash_texts(*parts, json.dumps(identify(model)))
                row = Row(url, json.dumps(body).encode())
                has_valid_row = True
            except InvalidRequestError as error:
                first_error = first_error or error
                hashes = "", hash_texts(str(line.number))
                row = Row("", msgspec.json.encode(Failure.of(error)))
            try:
                self._insert(line, hashes, model, row)
            except sqlite3.IntegrityError:
                raise self._duplicate_error(name, line) from None
            yield
        if not has_valid_row:
            problem = f"no row that can run: {first_error}" if first_error else "no rows"
            raise InvalidRequestError(f"{name} has {problem}")

    def _insert(self, line: Line, hashes: tuple[str, str], model: str | None, row: Row) -> None:
        custom_id = custom_id_of(line)
        self._database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, 0)",
            (line.number, _key(custom_id), *hashes, json.dumps(custom_id), len(row.body), model),
        )
        self._database.execute(
            "INSERT INTO bodies VALUES (?, ?, ?)", (line.number, row.url, row.body)
        )
        self.row_count += 1

    def _duplicate_error(self, name: str, line: Line) -> DuplicateIdError:
        custom_id = custom_id_of(line)
        (first,) = self._fetch_one("SELECT line FROM rows WHERE key = ?", _key(custom_id))
        error = DuplicateIdError(
            f"lines {first} and {line.number} of {name} have the same custom_id, "
            f"{custom_id!r:.200}; give each row its own",
            param="custom_id",
        )
        error.line = line.number
        return error

    def models(self) -> list[str | None]:
        """The names that rows ask for, with None if any names none."""
        return [model for (model,) in self._database.execute("SELECT DISTINCT model FROM rows")]

    def match(self, record: dict[str, Any]) -> Verdict:
        """Judges an earlier run's record, and marks its row as done if the result still holds."""
        custom_id = record.get("custom_id")
        query = f"SELECT done, {_ENTRY_COLUMNS} FROM rows WHERE key = ?"
        found = self._fetch_one(query, _key(custom_id))
        if record.get("error") and (found or custom_id is None):
            return "discard"
        if found is None:
            return "unrelated"
        is_done, *columns = found
        entry = _entry_of(columns)
        stored = stamp_in(record["id"])
        now = entry.stamp(self._fingerprints)
        if stored.shows_replaced_weights(now):
            self._replaced_models.add(entry.model)
        is_from_older_weights = entry.model in self._replaced_models and not stored.by_weights
        if is_done or is_from_older_weights or not stored.holds_for(now):
            return "outdated"
        self._database.execute("UPDATE rows SET done = 1 WHERE line = ?", (entry.line,))
        return "done"

    def forget_matches(self) -> None:
        self._database.execute("UPDATE rows SET done = 0")

    def unfinished(self) -> Iterator[LedgerEntry]:
        """The rows that are left, grouped by model: so each loads once, and has full batches."""
        query = f"SELECT {_ENTRY_COLUMNS} FROM rows WHERE NOT done ORDER BY model, line"
        return map(_entry_of, self._database.execute(query))

    def read(self, entry: LedgerEntry) -> Row | Failure:
        """The row, or the reason why its line is none."""
        url, body = self._fetch_one("SELECT url, body FROM bodies WHERE line = ?", entry.line)
        return Row(url, body) if url else msgspec.json.decode(body, type=Failure)

    def _fetch_one(self, query: str, value: object) -> Any:
        return self._database.execute(query, (value,)).fetchone()


def _entry_of(columns: list[Any]) -> LedgerEntry:
    line, row_hash, identity_hash, custom_id, size, model = columns
    return LedgerEntry(line, row_hash, identity_hash, json.loads(custom_id), size, model)


def _key(custom_id: object) -> str | None:
    return None if custom_id is None else str(custom_id)
