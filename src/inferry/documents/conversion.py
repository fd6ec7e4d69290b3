"""Many documents into a folder, resumably."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from inferry.batch.client import Client, model_identity
from inferry.core.errors import InvalidRequestError
from inferry.core.events import Progress
from inferry.documents.document import Document
from inferry.documents.journal import Entry, Header, latest_pages
from inferry.documents.pages import PageMaker, draw_boxes
from inferry.documents.places import STATE_FOLDER, Place, Places, find_inputs, real
from inferry.documents.ranges import PageRanges
from inferry.documents.records import Flag, Page
from inferry.documents.renderer import Source
from inferry.system.concurrency import for_each
from inferry.system.files import file_digest, locked, printable, write_atomically

# Settings that change how a request travels, and not what it gives.
NO_PART_OF_THE_METHOD = ("timeout", "concurrency", "retry_wait", "cache_prompt")
TASK = "Reading pages"


class FlaggedPage(msgspec.Struct, frozen=True):
    page: int
    flags: list[Flag]
    error: str | None


class Outcome(msgspec.Struct, kw_only=True):
    """What became of one input."""

    source: str
    markdown: str | None = None  # The outputs' paths.
    json: str | None = None
    pages: int = 0
    resumed: int = 0  # Of those, the ones that an earlier run had finished.
    flagged: list[FlaggedPage] = []
    error: str | None = None  # Why it could not be read at all.


@dataclass
class _Task:
    """One document. Its pages stay on disk until the last is done."""

    source: Source
    header: Header
    place: Place
    outcome: Outcome
    count: int
    numbers: list[int]
    unread: set[int]
    left: int = 0
    failed: dict[int, Page] = field(default_factory=dict)  # The next run tries them again.

    def drawing(self, number: int) -> Path:
        return self.place.boxes / f"page-{number:0{len(str(self.count))}}.png"


class Conversion:
    def __init__(
        self,
        maker: PageMaker,
        client: Client,
        folder: Path,
        boxes: bool,
        on_progress: Callable[[Progress], object],
    ) -> None:
        self._maker, self._folder, self._boxes, self._on_progress = (
            maker,
            folder,
            boxes,
            on_progress,
        )
        self._places = Places(folder)
        profile = msgspec.to_builtins(client.profile) | {"model": model_identity(client)}
        for name in NO_PART_OF_THE_METHOD:
            del profile["settings"][name]
        self._method = hashlib.sha256(msgspec.json.encode(profile, order="sorted")).hexdigest()
        self._done = self._total = 0

    async def convert(self, paths: list[Path], ranges: PageRanges, at_once: int) -> list[Outcome]:
        inputs = find_inputs(paths, self._folder)
        with locked(self._folder / STATE_FOLDER / "lock", printable(self._folder)):
            outcomes, tasks = [Outcome(source=printable(path)) for path in inputs], []
            for path, outcome in zip(inputs, outcomes, strict=True):
                try:
                    tasks.append(await self._survey(path, ranges, outcome))
                except InvalidRequestError as error:
                    outcome.error = str(error)
            self._total = sum(len(task.unread) for task in tasks)
            self._on_progress(Progress(TASK, 0, self._total, "pages"))
            await for_each(self._pages(tasks), self._do_page, at_once)
        return outcomes

    async def _survey(self, path: Path, ranges: PageRanges, outcome: Outcome) -> _Task:
        digest, source = await asyncio.to_thread(file_digest, path), Source.of(path)
        count = await self._maker.renderer.count(source)
        numbers = ranges.within(count, source.name)
        header = Header(source=printable(real(path)), sha256=digest)
        place = self._places.claim(path, header)
        unread = set(numbers) - place.journal.pages(header, self._method).keys()
        outcome.pages, outcome.resumed = len(numbers), len(numbers) - len(unread)
        return _Task(source, header, place, outcome, count, numbers, unread)

    def _pages(self, tasks: list[_Task]) -> Iterator[tuple[_Task, int, Page | None]]:
        for task in tasks:
            known = task.place.journal.pages(task.header, self._method) if self._boxes else {}
            numbers = [
                n
                for n in task.numbers
                if n in task.unread or (self._boxes and not task.drawing(n).exists())
            ]
            task.left = len(numbers)
            if not numbers:
                self._write(task)
            yield from ((task, number, known.get(number)) for number in numbers)

    async def _do_page(self, entry: tuple[_Task, int, Page | None]) -> None:
        task, number, known = entry
        page, picture = await self._maker.make(task.source, number, known)
        if known is None:
            task.drawing(number).unlink(missing_ok=True)  # It shows another method's boxes.
            if "error" in page.flags:
                task.failed[number] = page
            else:
                task.place.journal.append(task.header, Entry(page, self._method))
            self._done += 1
            self._on_progress(Progress(TASK, self._done, self._total, "pages"))
        if self._boxes and picture:
            task.place.boxes.mkdir(exist_ok=True)
            write_atomically(
                task.drawing(number), await asyncio.to_thread(draw_boxes, page, picture)
            )
        task.left -= 1
        if not task.left:
            self._write(task)

    def _write(self, task: _Task) -> None:
        """The outputs keep the pages of earlier runs, where this one has nothing better."""
        header, place, outcome = task.header, task.place, task.outcome
        entries = place.journal.entries(header)
        current = latest_pages(entries, self._method) | task.failed
        asked = [current[number] for number in task.numbers]
        outcome.flagged = [
            FlaggedPage(page.number, page.flags, page.error) for page in asked if page.flags
        ]
        if len(task.failed) == len(asked):
            outcome.error = f"{outcome.source}: {asked[0].error}"
            return
        good = {page.number: page for page in asked if page.number not in task.failed}
        pages = task.failed | latest_pages(entries) | good
        document = Document(
            source=header.source,
            sha256=header.sha256,
            page_count=task.count,
            pages=[pages[number] for number in sorted(pages)],
        )
        as_json = msgspec.json.format(msgspec.json.encode(document)) + b"\n"
        before = next((each.written for each in reversed(entries) if each.written), {})
        written = {
            path.suffix: _replace(path, data, before.get(path.suffix))
            for path, data in ((place.json, as_json), (place.markdown, document.markdown.encode()))
        }
        if written != before:
            place.journal.append(header, Entry(written=written))
        outcome.markdown, outcome.json = printable(place.markdown), printable(place.json)


def _replace(path: Path, data: bytes, last_written: str | None) -> str:
    """Returns the data's hash. A file that was corrected by hand is left alone, or backed up."""
    digest, found = hashlib.sha256(data).hexdigest(), file_digest(path) if path.exists() else None
    if found is None or digest not in (found, last_written):
        if found and last_written and found != last_written:
            write_atomically(path.with_name(f"{path.name}.{found[:8]}.bak"), path.read_bytes())
        write_atomically(path, data)
    return digest
