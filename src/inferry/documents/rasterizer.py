"""The renderer's child process, which gives the pixels and the text of PDFs and scans."""

import contextlib
import io
import math
import os
import queue
from collections.abc import Iterator
from pathlib import Path

import pypdfium2 as pdfium
from PIL import Image

from inferry.core.errors import Failure, InferryError, InvalidRequestError
from inferry.core.limits import Limits
from inferry.documents.layer.layout import LayerReader
from inferry.documents.layer.records import NO_LAYER, PageLayer
from inferry.documents.renderer import Refusal, Rendering, RenderRequest, Source
from inferry.media import images
from inferry.system import host, process
from inferry.system.channel import Channel

POINTS_PER_INCH = 72
PAGES_PER_OPENING = 16  # PDFium keeps what it has parsed until the document closes.
LONGEST_SIDE = 2**15


class _Pdf:
    """An open PDF."""

    def __init__(self, file: Path | bytes, source: Source, limits: Limits) -> None:
        self._file = file
        self._name = source.name
        self._password = source.password
        self._pages_loaded = 0
        self._open()
        self.count: int = len(self._document)
        limits.enforce("document_pages", self.count, self._name, "pages")
        self._layers = LayerReader(self._page, self.count)

    def _open(self) -> None:
        try:
            self._document = self._unlock()
            self._document.init_forms()  # Or what was typed into a form would not show.
        except pdfium.PdfiumError as error:
            param = "password" if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD else None
            message = f"{self._name} is {self._problem(error)}"
            raise InvalidRequestError(message, param=param) from None

    def _unlock(self) -> pdfium.PdfDocument:
        """One password serves a whole run, in which other files may open without any."""
        try:
            return self._load(None)
        except pdfium.PdfiumError as error:
            if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD or not self._password:
                raise
        return self._load(self._password)

    def _load(self, password: str | None) -> pdfium.PdfDocument:
        file = self._file.open("rb") if isinstance(self._file, Path) else self._file
        return pdfium.PdfDocument(file, password, autoclose=True)

    def _problem(self, error: pdfium.PdfiumError) -> str:
        if error.err_code == pdfium.raw.FPDF_ERR_SECURITY:
            return "encrypted in a way that no password opens; save a copy without its protection"
        if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD:
            return f"a damaged PDF: {error}"
        if self._password:
            return "encrypted, and the password is wrong"
        return "encrypted; give its password with --password"

    def _page(self, number: int) -> pdfium.PdfPage:
        """Only one page may be open at a time."""
        self._pages_loaded += 1
        if self._pages_loaded % PAGES_PER_OPENING == 0:
            self._document.close()
            self._open()
        return self._document[number - 1]

    @contextlib.contextmanager
    def _naming_damage(self, number: int) -> Iterator[None]:
        try:
            yield
        except (pdfium.PdfiumError, ValueError, ZeroDivisionError) as error:
            message = f"page {number} of {self._name} is damaged: {error}"
            raise InvalidRequestError(message) from None

    def text_layer(self, number: int, use_hidden: bool) -> PageLayer:
        with self._naming_damage(number):
            return self._layers.read(number, use_hidden)

    def render(self, number: int, dpi: float, max_pixels: int) -> Rendering:
        with self._naming_damage(number):
            page = self._page(number)
            width, height = page.get_size()
            scale = min(dpi / POINTS_PER_INCH, _largest_scale(width, height, max_pixels))
            picture = page.render(scale=scale).to_pil().convert("RGB")
            page.close()
        return Rendering(
            picture.tobytes(), picture.size, round(width, 2), round(height, 2), "point"
        )


class _Scan:
    """An open image file, of one page or of many."""

    def __init__(self, file: Path | bytes, name: str, limits: Limits) -> None:
        stream = file if isinstance(file, Path) else io.BytesIO(file)
        expected = f"PDF and no {images.ANY_IMAGE}"
        self._pages = images.ImageFile(stream, name, limits, "document_pages", expected)
        self.count = len(self._pages.sizes)

    def text_layer(self, number: int, use_hidden: bool) -> PageLayer:
        return NO_LAYER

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
    """Opens a document as the kind of file that its first bytes show."""
    file = Path(os.fsdecode(source.path)) if source.path else source.data or b""
    with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as stream:
        head = stream.read(1024)
    if not head:
        raise InvalidRequestError(f"{source.name} is empty")
    if head.startswith(b"%PDF-"):
        return _Pdf(file, source, limits)
    try:
        return _Scan(file, source.name, limits)
    except InvalidRequestError:
        # A PDF may have some rubbish before its header.
        may_be_pdf = b"%PDF-" in head or source.name.lower().endswith(".pdf")
        if not may_be_pdf:
            raise
    return _Pdf(file, source, limits)


def _refusal(error: InferryError | MemoryError | OSError, name: str, limits: Limits) -> Refusal:
    if isinstance(error, MemoryError):
        limit = limits.describe("render_bytes")
        error = InvalidRequestError(f"{name} takes too much memory to render: {limit}")
    elif isinstance(error, OSError):
        error = InvalidRequestError(f"cannot read {name}: {error.strerror}")
    return Refusal(Failure.of(error))


def main() -> None:
    images.trust_our_own_limit()
    channel = Channel(process.connect_to_parent())
    requests: queue.SimpleQueue[RenderRequest] = queue.SimpleQueue()
    channel.listen(RenderRequest, requests.put)
    while True:
        request = requests.get()
        host.cap_own_memory(request.limits.render_bytes)
        try:
            if request.source:
                name = request.source.name
                document = _open(request.source, request.limits)
            answer: int | Rendering | PageLayer | Refusal
            if request.page is None:
                answer = document.count
            elif request.layer:
                answer = document.text_layer(request.page, use_hidden=request.layer == "any")
            else:
                answer = document.render(request.page, request.dpi, request.max_pixels)
        except (InferryError, MemoryError, OSError) as error:
            answer = _refusal(error, name, request.limits)
        channel.send(answer)


if __name__ == "__main__":
    main()
