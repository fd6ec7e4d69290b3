"""The output file: taken over from an earlier run, and then appended to."""

import contextlib
import os
from collections.abc import Generator, Iterator
from pathlib import Path

from inferry.batch_files.ledger import Ledger
from inferry.batch_files.records import read_records
from inferry.core.errors import InvalidRequestError
from inferry.system.files import printable, replacing
from inferry.system.jsonl import encode_line

OUTDATED_SUFFIX = ".old"


class Output:
    def __init__(self, path: Path) -> None:
        self.path, self.name = Path(os.path.realpath(path)), printable(path)
        self.outdated_path = self.path.with_name(self.path.name + OUTDATED_SUFFIX)
        self.lock_path = self.path.with_name(f".{self.path.name}.lock")
        self.resumed = self.outdated = 0
        if path.exists() and not path.is_file():
            raise InvalidRequestError(
                f"{self.name} is not a file, so a run could not resume from it", param="output"
            )

    def resume(self, ledger: Ledger) -> Generator[None, None, None]:
        """A step a record. Of the input's rows, it leaves only good results that still hold.

        Failed rows are tried again. Results of rows that have since changed move to another file,
        and records of rows that are no longer there stay.
        """
        if not self.path.exists():
            return
        kept_bytes, whole = 0, True
        for line, verdict in self._sorted(ledger):
            self.resumed += verdict == "done"
            self.outdated += verdict == "outdated"
            kept_bytes, whole = kept_bytes + len(line), whole and verdict in ("done", "other")
            yield
        if whole and kept_bytes == self.path.stat().st_size:
            return
        ledger.forget_matches()
        with replacing(self.path) as kept, contextlib.ExitStack() as stack:
            old = stack.enter_context(self.outdated_path.open("ab")) if self.outdated else kept
            for line, verdict in self._sorted(ledger):
                (old if verdict == "outdated" else kept).write(line)
                yield

    def _sorted(self, ledger: Ledger) -> Iterator[tuple[bytes, str]]:
        with self.path.open("rb") as file:
            for record in read_records(file, self.name):
                verdict = ledger.match(record) if record else "void"
                yield b"" if verdict == "void" else encode_line(record) + b"\n", verdict
