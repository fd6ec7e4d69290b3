"""Converts many documents into an output folder, in a run that can be resumed."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from inferry.batch.client import Client, model_identity
from inferry.core.errors import InvalidRequestError
from inferry.core.events import Progress
from inferry.documents.document import Document
from inferry.documents.inputs import find_inputs
from inferry.documents.journal import JournalEntry, JournalHeader
from inferry.documents.outputs import STATE_FOLDER, OutputFiles, OutputFolder, replace_output
from inferry.documents.pages import PageMaker, draw_boxes
from inferry.documents.ranges import PageRanges
from inferry.documents.records import Flag, Page
from inferry.documents.renderer import Source
from inferry.system.concurrency import Gate, for_each, to_cancellable_thread
from inferry.system.files import file_digest, locked, printable, real_path, write_atomically
from inferry.targets.identity import Fingerprints, Stamp

# Settings that change how a request travels, and not what it gives.
TRANSPORT_SETTINGS = ("timeout", "concurrency", "retry_wait", "outage_wait", "cache_prompt")
PROGRESS_TITLE = "Reading pages"


class FlaggedPage(msgspec.Struct, frozen=True):
    """A doubtful page of an input, with the reasons."""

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
class _DocumentPlan:
    """What a run has to do for one document. It holds no pages, since a run plans all at once."""

    source: Source
    header: JournalHeader
    files: OutputFiles
    outcome: Outcome
    page_count: int
    asked: list[int]  # The numbers of the pages that the caller wants.
    unread: set[int]  # Those of them that no earlier run has finished.

    def drawing(self, number: int) -> Path:
        """The file that shows a page's boxes."""
        digits = len(str(self.page_count))
        return self.files.boxes / f"page-{number:0{digits}}.png"


class _OpenDocument:
    """A document whose turn has come. It holds its pages until its outputs are written."""

    def __init__(self, plan: _DocumentPlan, method: Stamp) -> None:
        self.plan = plan
        self.pages_left = 0
        self.finished = plan.files.journal.read(plan.header, method)
        self._failed: dict[int, Page] = {}

    def add_page(self, page: Page, method: Stamp) -> None:
        """A failed page stays out of the journal, so that the next run tries it again."""
        if "error" in page.flags:
            self._failed[page.number] = page
        else:
            self._record(JournalEntry(page, method.by_identity, method.by_weights))

    def write_outputs(self) -> None:
        """Writes the Markdown and the JSON, unless every page failed, and fills in the outcome."""
        plan, outcome = self.plan, self.plan.outcome
        this_run = self.finished.reusable | self._failed
        asked = [this_run[number] for number in plan.asked]
        outcome.flagged = [
            FlaggedPage(page.number, page.flags, page.error) for page in asked if page.flags
        ]
        if len(self._failed) == len(asked):
            outcome.error = f"{outcome.source}: {asked[0].error}"
            return
        document = self._assemble(asked)
        outputs = {
            plan.files.json: msgspec.json.format(msgspec.json.encode(document)) + b"\n",
            plan.files.markdown: document.markdown.encode(),
        }
        before = self.finished.written
        written = {}
        for path, data in outputs.items():
            written[path.suffix] = replace_output(path, data, before.get(path.suffix))
        if written != before:
            self._record(JournalEntry(written=written))
        outcome.markdown = printable(plan.files.markdown)
        outcome.json = printable(plan.files.json)

    def _assemble(self, asked: list[Page]) -> Document:
        """Each page is this run's if that is good, or else an earlier run's, or else a failure."""
        good = {page.number: page for page in asked if page.number not in self._failed}
        pages = self._failed | self.finished.latest | good
        return Document(
            source=self.plan.header.source,
            sha256=self.plan.header.sha256,
            page_count=self.plan.page_count,
            pages=[pages[number] for number in sorted(pages)],
        )

    def _record(self, entry: JournalEntry) -> None:
        self.plan.files.journal.append(self.plan.header, entry)
        self.finished.add(entry)


class _PageTask(NamedTuple):
    document: _OpenDocument
    number: int


class Conversion:
    """One run of `Ocr.convert`. It plans every document, and then reads their pages in order."""

    def __init__(
        self,
        maker: PageMaker,
        client: Client,
        folder: Path,
        boxes: bool,
        on_progress: Callable[[Progress], object],
    ) -> None:
        self._maker = maker
        self._folder = folder
        self._boxes = boxes
        self._on_progress = on_progress
        self._outputs = OutputFolder(folder)
        self._client = client
        self._fingerprints = Fingerprints(maker.runner.target)
        self._pages_done = 0
        self._pages_total = 0

    async def convert(
        self, paths: list[Path], ranges: PageRanges, at_once: int | Gate
    ) -> list[Outcome]:
        inputs = find_inputs(paths, self._folder)
        outcomes = [Outcome(source=printable(path)) for path in inputs]
        with locked(self._folder / STATE_FOLDER / "lock", printable(self._folder)):
            await self._fingerprints.learn([None])
            plans = []
            for path, outcome in zip(inputs, outcomes, strict=True):
                try:
                    plans.append(await self._plan(path, ranges, outcome))
                except InvalidRequestError as error:
                    outcome.error = str(error)
            self._pages_total = sum(len(plan.unread) for plan in plans)
            self._report_progress()
            await for_each(self._page_tasks(plans), self._do_page, at_once)
        return outcomes

    async def _plan(self, path: Path, ranges: PageRanges, outcome: Outcome) -> _DocumentPlan:
        digest = await to_cancellable_thread(partial(file_digest, path))
        source = Source.of(path)
        page_count = await self._maker.renderer.count(source)
        asked = ranges.within(page_count, source.name)
        header = JournalHeader(source=printable(real_path(path)), sha256=digest)
        files = self._outputs.claim(path, header)
        unread = set(asked) - files.journal.read(header, self._method()).reusable.keys()
        outcome.pages = len(asked)
        outcome.resumed = len(asked) - len(unread)
        return _DocumentPlan(source, header, files, outcome, page_count, asked, unread)

    def _page_tasks(self, plans: list[_DocumentPlan]) -> Iterator[_PageTask]:
        """Opens each document only when its first page is wanted, so that memory stays flat."""
        for plan in plans:
            document = self._open(plan)
            numbers = [number for number in plan.asked if self._needs_work(plan, number)]
            document.pages_left = len(numbers)
            if not numbers:
                document.write_outputs()
            for number in numbers:
                yield _PageTask(document, number)

    def _open(self, plan: _DocumentPlan) -> _OpenDocument:
        """The model may have been downloaded since the plan was made, and have other weights."""
        document = _OpenDocument(plan, self._method())
        outdated = set(plan.asked) - plan.unread - document.finished.reusable.keys()
        plan.unread |= outdated
        plan.outcome.resumed -= len(outdated)
        self._pages_total += len(outdated)
        return document

    def _needs_work(self, plan: _DocumentPlan, number: int) -> bool:
        """A page that has been read may still lack its drawing."""
        return number in plan.unread or (self._boxes and not plan.drawing(number).exists())

    async def _do_page(self, task: _PageTask) -> None:
        document, number = task
        plan = document.plan
        known = document.finished.reusable.get(number)
        page, picture = await self._maker.make(plan.source, number, known)
        if known is None:
            plan.drawing(number).unlink(missing_ok=True)  # It shows another method's boxes.
            if page.tokens:
                await self._fingerprints.note_answer(None)
            document.add_page(page, self._method())
            self._pages_done += 1
            self._report_progress()
        if self._boxes and picture:
            plan.files.boxes.mkdir(exist_ok=True)
            png = await asyncio.to_thread(draw_boxes, page, picture)
            write_atomically(plan.drawing(number), png)
        document.pages_left -= 1
        if not document.pages_left:
            document.write_outputs()

    def _method(self) -> Stamp:
        """What the journal stores with each page."""
        fingerprint = self._fingerprints.known[None]
        return Stamp(
            _hash_method(self._client, model_identity(self._client)),
            fingerprint and _hash_method(self._client, fingerprint),
        )

    def _report_progress(self) -> None:
        self._on_progress(Progress(PROGRESS_TITLE, self._pages_done, self._pages_total, "pages"))


def _hash_method(client: Client, model: str) -> str:
    """A hash of the model and of all else that shapes a page."""
    profile = msgspec.to_builtins(client.profile) | {"model": model}
    for name in TRANSPORT_SETTINGS:
        del profile["settings"][name]
    return hashlib.sha256(msgspec.json.encode(profile, order="sorted")).hexdigest()
