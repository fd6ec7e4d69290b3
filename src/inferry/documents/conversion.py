"""Converts many documents into an output folder, in a run that can be resumed."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from inferry.core.errors import InvalidRequestError
from inferry.core.events import Progress
from inferry.documents.document import Document
from inferry.documents.inputs import find_inputs
from inferry.documents.journal import JournalContents, JournalEntry, JournalHeader
from inferry.documents.method import Method
from inferry.documents.outputs import (
    STATE_FOLDER,
    OutputFiles,
    OutputFolder,
    OutputOptions,
    replace_output,
)
from inferry.documents.pages import PageMaker, draw_boxes
from inferry.documents.ranges import PageRanges
from inferry.documents.records import Flag, Page
from inferry.documents.renderer import Source
from inferry.system.concurrency import Gate, for_each, to_cancellable_thread
from inferry.system.files import file_digest, locked, printable, real_path, write_atomically
from inferry.targets.identity import Fingerprints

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

    def __init__(self, plan: _DocumentPlan, method: Method, options: OutputOptions) -> None:
        self.plan = plan
        self._options = options
        self.pages_left = 0
        self.finished = plan.files.journal.read(plan.header, method)
        # This run's pages. Their method may be newer than the one that the journal was read for.
        self._read: dict[int, Page] = {}
        self._failed: dict[int, Page] = {}

    def add_page(self, page: Page, method: Method) -> None:
        """A failed page stays out of the journal, so that the next run tries it again."""
        if "error" in page.flags:
            self._failed[page.number] = page
        else:
            if replaced := self.finished.latest.get(page.number):
                self.plan.files.pictures.remove(replaced)
            self.plan.files.pictures.remove(page)  # Any are of the document's earlier bytes.
            self._read[page.number] = page
            stamp = method.stamp_of(page)
            self._record(JournalEntry(page, stamp.by_identity, stamp.by_weights))

    def write_outputs(self) -> None:
        """Writes the Markdown and the JSON, unless every page failed, and fills in the outcome."""
        plan, outcome = self.plan, self.plan.outcome
        this_run = self.finished.reusable | self._read | self._failed
        asked = [this_run[number] for number in plan.asked]
        outcome.flagged = [
            FlaggedPage(page.number, page.flags, page.error) for page in asked if page.flags
        ]
        if len(self._failed) == len(asked):
            outcome.error = f"{outcome.source}: {asked[0].error}"
            return
        document = self._assemble(asked)
        markdown = document.to_markdown(keep_headers=self._options.keep_headers)
        outputs = {
            plan.files.json: msgspec.json.format(msgspec.json.encode(document)) + b"\n",
            plan.files.markdown: markdown.encode(),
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
        if self._options.pictures:
            pages = {
                number: self.plan.files.pictures.linked(page) for number, page in pages.items()
            }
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
        model_identity: str,
        folder: Path,
        options: OutputOptions,
        on_progress: Callable[[Progress], object],
    ) -> None:
        self._maker = maker
        self._folder = folder
        self._options = options
        self._on_progress = on_progress
        self._outputs = OutputFolder(folder)
        self._model_identity = model_identity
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
        source = Source.of(path, self._maker.options.password)
        page_count = await self._maker.renderer.count(source)
        asked = ranges.within(page_count, source.name)
        header = JournalHeader(source=printable(real_path(path)), sha256=digest)
        files = self._outputs.claim(path, header)
        finished = await self._read_journal(files, header)
        unread = set(asked) - finished.reusable.keys()
        outcome.pages = len(asked)
        outcome.resumed = len(asked) - len(unread)
        return _DocumentPlan(source, header, files, outcome, page_count, asked, unread)

    async def _read_journal(self, files: OutputFiles, header: JournalHeader) -> JournalContents:
        """Whether a model's page still holds depends on the profile, which may be unchosen yet."""
        finished = files.journal.read(header, self._method())
        may_use_model = self._maker.options.text_layer != "only"
        has_model_pages = any(page.tries for page in finished.latest.values())
        if may_use_model and has_model_pages and not self._maker.runner.has_chosen:
            await self._maker.runner.get()
            return files.journal.read(header, self._method())
        return finished

    def _page_tasks(self, plans: list[_DocumentPlan]) -> Iterator[_PageTask]:
        """Opens each document only when its first page is wanted, so that memory stays flat."""
        for plan in plans:
            document = self._open(plan)
            numbers = [number for number in plan.asked if self._needs_work(document, number)]
            document.pages_left = len(numbers)
            if not numbers:
                document.write_outputs()
            for number in numbers:
                yield _PageTask(document, number)

    def _open(self, plan: _DocumentPlan) -> _OpenDocument:
        """The model may have been downloaded since the plan was made, and have other weights."""
        document = _OpenDocument(plan, self._method(), self._options)
        outdated = set(plan.asked) - plan.unread - document.finished.reusable.keys()
        plan.unread |= outdated
        plan.outcome.resumed -= len(outdated)
        self._pages_total += len(outdated)
        return document

    def _needs_work(self, document: _OpenDocument, number: int) -> bool:
        """A page that has been read may still lack its drawing, or its pictures' files."""
        plan = document.plan
        if number in plan.unread:
            return True
        if self._options.boxes and not plan.drawing(number).exists():
            return True
        page = document.finished.reusable[number]
        return self._options.pictures and plan.files.pictures.lacks_any(page)

    async def _do_page(self, task: _PageTask) -> None:
        document, number = task
        plan = document.plan
        known = document.finished.reusable.get(number)
        with_picture = self._options.boxes or self._options.pictures
        page, picture = await self._maker.make(
            plan.source, number, known, with_picture=with_picture
        )
        if known is None:
            plan.drawing(number).unlink(missing_ok=True)  # It shows another method's boxes.
            if page.tokens:
                await self._fingerprints.note_answer(None)
            document.add_page(page, self._method())
            self._pages_done += 1
            self._report_progress()
        if self._options.pictures and picture and "error" not in page.flags:
            await asyncio.to_thread(plan.files.pictures.save, page, picture)
        if self._options.boxes and picture:  # Last, since it draws on the picture.
            plan.files.boxes.mkdir(exist_ok=True)
            png = await asyncio.to_thread(draw_boxes, page, picture)
            write_atomically(plan.drawing(number), png)
        document.pages_left -= 1
        if not document.pages_left:
            document.write_outputs()

    def _method(self) -> Method:
        return Method.of(
            self._maker.runner.profile,
            self._maker.options.text_layer,
            self._model_identity,
            self._fingerprints.known[None],
        )

    def _report_progress(self) -> None:
        self._on_progress(Progress(PROGRESS_TITLE, self._pages_done, self._pages_total, "pages"))
