"""The renderer's process."""

import io
import math
import os
import queue
from pathlib import Path

import pypdfium2 as pdfium
from PIL import Image

from inferry.core.errors import Failure, InferryError, InvalidRequestError
from inferry.core.limits import Limits
from inferry.documents.renderer import Job, Refusal, Rendering, Source
from inferry.media import images
from inferry.system import host, process
from inferry.system.channel import Channel

POINTS_PER_INCH = 72
PAGES_PER_OPENING = 8  # PDFium keeps what it has parsed until the document closes.
LONGEST_SIDE = 2**15


class _Pdf:
    def __init__(self, file: Path | bytes, name: str, limits: Limits) -> None:
        self._file, self._name, self._rendered = file, name, 0
        self._open()
        self.count: int = len(self._document)
        limits.enforce("document_pages", self.count, name, "pages")

    def _open(self) -> None:
        file = self._file.open("rb") if isinstance(self._file, Path) else self._file
        try:
            self._document = pdfium.PdfDocument(file, autoclose=True)
            self._document.init_forms()  # Or what was typed into a form would not show.
        except pdfium.PdfiumError as error:
            locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
            problem = (
                "encrypted; save a copy without its password"
                if locked
                else f"a damaged PDF: {error}"
            )
            raise InvalidRequestError(f"{self._name} is {problem}") from None

    def render(self, number: int, dpi: float, max_pixels: int) -> Rendering:
        self._rendered += 1
        if self._rendered % PAGES_PER_OPENING == 0:
            self._document.close()
            self._open()
        try:
            page = self._document[number - 1]
            width, height = page.get_size()
            scale = min(dpi / POINTS_PER_INCH, _largest_scale(width, height, max_pixels))
            picture = page.render(scale=scale).to_pil().convert("RGB")
            page.close()
        except (pdfium.PdfiumError, ValueError, ZeroDivisionError) as error:
            raise InvalidRequestError(
                f"page {number} of {self._name} is damaged: {error}"
            ) from None
        return Rendering(
            picture.tobytes(), picture.size, round(width, 2), round(height, 2), "point"
        )


class _Scan:
    def __init__(self, file: Path | bytes, name: str, limits: Limits) -> None:
        stream = file if isinstance(file, Path) else io.BytesIO(file)
        self._pages = images.Pages(stream, name, limits, "document_pages")
        self.count = len(self._pages.sizes)

    def render(self, number: int, dpi: float, max_pixels: int) -> Rendering:
        picture = self._pages.decode(number - 1)
        width, height = picture.size
        true_height = height * self._pages.pixel_shape()
        scale = min(1, _largest_scale(width, true_height, max_pixels))
        size = (max(1, int(width * scale)), max(1, round(true_height * scale)))
        picture = picture.resize(size, Image.Resampling.LANCZOS)
        return Rendering(picture.tobytes(), picture.size, width, height, "pixel")


def _largest_scale(width: float, height: float, max_pixels: int) -> float:
    return min(math.sqrt(max_pixels / (width * height)), LONGEST_SIDE / max(width, height))


def _open(source: Source, limits: Limits) -> _Pdf | _Scan:
    """The kind of file is read from its bytes."""
    file = Path(os.fsdecode(source.path)) if source.path else source.data or b""
    with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as stream:
        head = stream.read(1024)
    if not head:
        raise InvalidRequestError(f"{source.name} is empty")
    named_pdf = source.name.lower().endswith(".pdf")
    try:
        return (_Pdf if head.startswith(b"%PDF-") else _Scan)(file, source.name, limits)
    except InvalidRequestError:
        if head.startswith(b"%PDF-") or not (named_pdf or b"%PDF-" in head):
            raise
    return _Pdf(file, source.name, limits)  # A PDF may have some rubbish before its header.


def main() -> None:
    images.trust_our_own_limit()
    channel = Channel(process.connect_to_parent())
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    channel.listen(Job, jobs.put)
    while True:
        job = jobs.get()
        host.cap_own_memory(job.limits.render_bytes)
        try:
            if job.source:
                name = job.source.name
                document = _open(job.source, job.limits)
            answer = (
                document.count
                if job.page is None
                else document.render(job.page, job.dpi, job.max_pixels)
            )
        except InferryError as error:
            channel.send(Refusal(Failure.of(error)))
        except MemoryError:
            large = f"{name} takes too much memory to render: {job.limits.describe('render_bytes')}"
            channel.send(Refusal(Failure.of(InvalidRequestError(large))))
        except OSError as error:
            channel.send(
                Refusal(Failure.of(InvalidRequestError(f"cannot read {name}: {error.strerror}")))
            )
        else:
            channel.send(answer)


if __name__ == "__main__":
    main()
