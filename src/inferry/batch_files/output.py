"""The output file: taken over from an earlier run, and then appended to."""

import contextlib
import os
from collections.abc import Generator, Iterator
from pathlib import Path

from inferry.batch_files.ledger import Ledger, Verdict
from inferry.batch_files.records import read_records
from inferry.core.errors import InvalidRequestError
from inferry.system.files import printable, replacing, storing
from inferry.system.jsonl import encode_line

OUTDATED_SUFFIX = ".old"


class OutputFile:
    """The file of a run's records, with its lock and the file that outdated records move to."""

    def __init__(self, path: Path) -> None:
        self.name = printable(path)
        self.path = Path(os.path.realpath(path))
        self.outdated_path = self.path.with_name(self.path.name + OUTDATED_SUFFIX)
        self.lock_path = self.path.with_name(f".{self.path.name}.lock")
        self.resumed = 0  # `resume` counts these two.
        self.outdated = 0
        if path.exists() and not path.is_file():
            raise InvalidRequestError(
                f"{self.name} is not a file, so a run could not resume from it", param="output"
            )

    def storing(self) -> contextlib.AbstractContextManager[None]:
        """Turns an error of the disk into one that names this file."""
        return storing(f"the results in {self.name}")

    def resume(self, ledger: Ledger) -> Generator[None, None, None]:
        """Marks the rows that an earlier run has done, and yields after each record.

        Errors and torn lines are removed, so their rows run again. Results of rows that have since
        changed move to another file. Records of rows that are no longer in the input stay.
        """
        if not self.path.exists():
            return
        kept_bytes = 0
        must_rewrite = False
        for line, verdict in self._judged_lines(ledger):
            if verdict in ("done", "unrelated"):
                kept_bytes += len(line)
            else:
                must_rewrite = True
            yield
        # The sizes differ where the file was saved in another encoding, or with other line ends.
        if must_rewrite or kept_bytes != self.path.stat().st_size:
            ledger.forget_matches()
            yield from self._rewrite(ledger)

    def _rewrite(self, ledger: Ledger) -> Generator[None, None, None]:
        with replacing(self.path) as kept, contextlib.ExitStack() as stack:
            if self.outdated:
                outdated = stack.enter_context(self.outdated_path.open("ab"))
            for line, verdict in self._judged_lines(ledger):
                if verdict == "outdated":
                    outdated.write(line)
                elif verdict != "discard":
                    kept.write(line)
                yield

    def _judged_lines(self, ledger: Ledger) -> Iterator[tuple[bytes, Verdict]]:
        """Each pass counts afresh, since the second knows which models' weights were replaced."""
        self.resumed = self.outdated = 0
        with self.path.open("rb") as file:
            for record in read_records(file, self.name):
                if record is None:
                    yield b"", "discard"
                    continue
                verdict = ledger.match(record)
                if verdict == "done":
                    self.resumed += 1
                elif verdict == "outdated":
                    self.outdated += 1
                yield encode_line(record) + b"\n", verdict
