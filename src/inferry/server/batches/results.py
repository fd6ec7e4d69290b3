"""From a batch's records to its output file and its error file."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from inferry.batch_files.records import custom_id_of, hash_texts, read_records, record_id
from inferry.core.limits import Limits
from inferry.system.files import replacing
from inferry.system.jsonl import encode_line, read_lines
from inferry.targets.identity import Stamp

EXPIRED_CODE = "batch_expired"
EXPIRED_MESSAGE = "the batch's completion window ended before this row had run"


class Results:
    """A batch's records, and how many there are of each kind. Each generator yields after a row."""

    def __init__(self, records: Path) -> None:
        self.completed = 0
        self.failed = 0
        self.expired = 0  # Of those that failed.
        self._records = records

    def count(self) -> Generator[None, None, None]:
        self.completed = self.failed = self.expired = 0
        for record in self._read():
            if record.get("error"):
                self.failed += 1
            else:
                self.completed += 1
            yield

    def split(
        self, output: Path, errors: Path, expired_input: Path | None, limits: Limits
    ) -> Generator[None, None, None]:
        """Writes the two files. Each row of `expired_input` that has no record gets an error."""
        recorded_ids = set()
        failed_lines = set()  # A line that is no valid row may have no id.
        with replacing(output) as good, replacing(errors) as bad:
            for record in self._read():
                if error := record.get("error"):
                    bad.write(encode_line(record) + b"\n")
                    failed_lines.add(error["line"])
                else:
                    good.write(encode_line(record) + b"\n")
                    if expired_input:
                        recorded_ids.add(record["custom_id"])
                yield
            if expired_input is None:
                return
            with expired_input.open("rb") as source:
                for line in read_lines(source, limits):
                    custom_id = custom_id_of(line)
                    if custom_id not in recorded_ids and line.number not in failed_lines:
                        bad.write(_expiry_record(custom_id, line.number))
                        self.failed += 1
                        self.expired += 1
                    yield

    def _read(self) -> Iterator[dict[str, Any]]:
        if self._records.exists():
            with self._records.open("rb") as source:
                yield from filter(None, read_records(source, "its record of rows"))


def _expiry_record(custom_id: object, line: int) -> bytes:
    record = {
        "id": record_id(Stamp(hash_texts(str(line)))),
        "custom_id": custom_id,
        "response": None,
        "error": {"code": EXPIRED_CODE, "message": EXPIRED_MESSAGE, "line": line},
    }
    return encode_line(record) + b"\n"
