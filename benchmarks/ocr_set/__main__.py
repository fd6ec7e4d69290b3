"""OCR's errors, flags and cost, on generated pages and on real PDFs."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pypdfium2

from benchmarks import common
from benchmarks.ocr_set import faults, pages, readers, scoring
from benchmarks.ocr_set.pages import KnownPage
from inferry.documents.ranges import PageRanges

FOLDER = Path("build/benchmarks/ocr-set")
READERS = {
    "inferry": readers.inferry(),
    "pymupdf4llm": readers.pymupdf4llm,
    "tesseract": readers.tesseract,
}


def _known_pages(options: argparse.Namespace) -> list[KnownPage]:
    every = pages.write(FOLDER / f"seed-{options.seed}", options.seed)
    return [page for page in every if re.search(options.pages, page.path.stem)]


def quality(options: argparse.Namespace) -> None:
    known = _known_pages(options)
    groups = {
        "born digital": [page for page in known if page.condition == "digital"],
        "scans": [page for page in known if page.condition != "digital"],
    }
    for name in options.readers:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=FOLDER))
        print(f"{name}, into {folder}")
        for label, group in groups.items():
            if not group:
                continue
            cost = readers.timed(READERS[name], [page.path for page in group], folder)
            scores = [
                scoring.score(page.lines, readers.markdown_of(page.path, folder)) for page in group
            ]
            rate = sum(each.errors for each in scores) / sum(each.characters for each in scores)
            print(
                f"  {label}: {rate:.3%} errors on {len(group)} pages; a page took "
                f"{cost.seconds / len(group):.2f} s, or {cost.cpu_seconds / len(group):.2f} of CPU",
                flush=True,
            )
        if name == "inferry":
            _report_flags(known, folder)


def _report_flags(known: list[KnownPage], folder: Path) -> None:
    flagged: dict[str, list[bool]] = {"exact": [], "with slips": [], "with a damaged line": []}
    for page in known:
        score = scoring.score(page.lines, readers.markdown_of(page.path, folder))
        flags = readers.pages_of(page.path, folder)[0]["flags"]
        kind = "with slips" if score.changed else "exact"
        kind = "with a damaged line" if score.damaged else kind
        flagged[kind].append(bool(flags))
        if score.errors or flags:
            print(f"    {page.path.stem}: {score.errors} errors, {kind}, flags {flags}")
    for kind, results in flagged.items():
        print(f"  pages {kind}: {sum(results)} of {len(results)} flagged")


def against_release(options: argparse.Namespace) -> None:
    """Seconds for a scanned page, each run on a page that neither has seen."""
    scans = [page.path for page in _known_pages(options) if page.condition == "scanned"]

    def seconds(reader: readers.Reader):
        files = iter(scans[::2])

        def measure() -> float:
            with tempfile.TemporaryDirectory() as folder:
                return readers.timed(reader, [next(files)], Path(folder)).seconds

        return measure

    ours, released = readers.inferry(), readers.inferry(options.release)
    print(common.interleave(len(scans[::2]), seconds(ours), seconds(released)))


def real(options: argparse.Namespace) -> None:
    """The letters and digits that `pdftotext` finds on a page, and we lack."""
    folder = Path(tempfile.mkdtemp(prefix="real-", dir=FOLDER))
    choices = ("--pages", options.pages or "1-", "--text-layer", options.text_layer)
    reader = readers.inferry(sys.executable, *choices)
    cost = readers.timed(reader, options.files, folder)
    total = lacking = count = flagged = 0
    for file in options.files:
        for page in readers.pages_of(file, folder):
            text = " ".join(block["text"] for block in page["blocks"])
            wanted, missing = scoring.missing_characters(
                readers.pdftotext(file, page["number"]), text
            )
            total, lacking = total + wanted, lacking + missing
            count, flagged = count + 1, flagged + bool(page["flags"])
            if missing or page["flags"]:
                print(f"  {file.name}, page {page['number']}: {missing} missing, {page['flags']}")
    print(f"{lacking / total:.3%} of {total} missing; {flagged} of {count} pages flagged")
    print(f"A page took {cost.seconds / count:.2f} s. The outputs are in {folder}.")


def flags(options: argparse.Namespace) -> None:
    """How often a scan is flagged when the reply about it has one wrong line, or none."""
    flagged: dict[str, list[bool]] = {name: [] for name in ("none", *faults.FAULTS)}
    for seed, (name, *page) in enumerate(_scans_for_faults(options), 1000 * options.seed):
        for trial in faults.trials(*page, options.faults, seed):
            flagged[trial.fault].append(trial.is_flagged)
            if trial.is_flagged == (trial.fault == "none"):
                print(f"  {name}: {trial}", flush=True)
    for fault, results in flagged.items():
        print(f"Fault {fault}: {sum(results)} of {len(results)} flagged")


def _scans_for_faults(options: argparse.Namespace) -> Iterator[tuple]:
    """For each: a name, the born-digital PDF, the page's number, its scan and its printed lines."""
    if not options.files:
        for page in _known_pages(options):
            if page.condition != "digital":
                yield page.path.stem, page.original, 1, page.path.read_bytes(), page.lines
    for file in options.files:
        count = len(pypdfium2.PdfDocument(file))
        for number in PageRanges(options.pages or None).within(count, file.name):
            scan = pages.scan(file, "scanned", options.seed + number, number)
            lines = readers.pdftotext(file, number, "-raw").splitlines()
            yield f"{file.name}, page {number}", file, number, scan, lines


def main() -> None:
    rows = {row.__name__: row for row in (quality, against_release, real, flags)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=rows)
    parser.add_argument("files", nargs="*", type=Path, help="the PDFs, for `real` or `flags`")
    parser.add_argument("--pages", default="", help="a pattern of names; for PDFs, as in 1-3")
    parser.add_argument("--text-layer", default="auto", help="for `real`; `only` needs no model")
    parser.add_argument("--faults", type=int, default=3, help="of each kind, for each page")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--release", type=Path, help="a Python that has release 0.1.0 installed")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other pages")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    common.describe_machine()
    rows[options.row](options)


if __name__ == "__main__":
    main()
