"""The readers that are compared. Each gets a list of PDFs, and runs in processes of its own."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.ocr_set.pages import SCAN_DPI

PYMUPDF4LLM = """
import pathlib, sys, pymupdf4llm
for name in sys.argv[2:]:
    target = pathlib.Path(sys.argv[1], pathlib.Path(name).stem + ".md")
    target.write_text(pymupdf4llm.to_markdown(name), encoding="utf-8")
"""

Reader = Callable[[list[Path], Path], None]  # Writes NAME.md for each file, in the folder.


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def _run(*command: object, check: bool = True) -> str:
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"}  # Tesseract's threads only slow it.
    arguments = list(map(str, command))
    done = subprocess.run(arguments, env=environment, check=check, capture_output=True, text=True)
    return done.stdout


def inferry(python: object = sys.executable, *flags: object) -> Reader:
    def read(files: list[Path], folder: Path) -> None:
        _run(python, "-m", "inferry", "ocr", *files, "-o", folder, *flags, check=False)

    return read


def pymupdf4llm(files: list[Path], folder: Path) -> None:
    """With its defaults, which call Tesseract for a scan."""
    _run(sys.executable, "-c", PYMUPDF4LLM, folder, *files)


def tesseract(files: list[Path], folder: Path) -> None:
    """On a rendering at the scans' own resolution, with its detection of orientation on."""
    for file in files:
        picture = folder / file.stem
        _run("pdftoppm", "-r", SCAN_DPI, "-gray", "-singlefile", file, picture)
        text = _run("tesseract", f"{picture}.pgm", "-", "--psm", 1, "--dpi", SCAN_DPI)
        (folder / f"{file.stem}.md").write_text(text, encoding="utf-8")


def pdftotext(file: Path, page: int, *flags: str) -> str:
    return _run("pdftotext", *flags, "-f", page, "-l", page, file, "-")


def timed(reader: Reader, files: list[Path], folder: Path) -> Cost:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    folder.mkdir(parents=True, exist_ok=True)
    began, used = time.monotonic(), cpu_seconds()
    reader(files, folder)
    return Cost(time.monotonic() - began, cpu_seconds() - used)


def markdown_of(file: Path, folder: Path) -> str:
    path = folder / f"{file.stem}.md"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def pages_of(file: Path, folder: Path) -> list[dict]:
    """From Inferry's JSON."""
    return json.loads((folder / f"{file.stem}.json").read_bytes())["pages"]
