"""The public names of OCR. `Session.ocr` makes an `Ocr`, and so does `Ocr(batch.Client(url))`."""

from inferry.documents.conversion import FlaggedPage, Outcome
from inferry.documents.document import Document
from inferry.documents.ocr import Ocr
from inferry.documents.records import Block, Merge, Page, Table

__all__ = ["Block", "Document", "FlaggedPage", "Merge", "Ocr", "Outcome", "Page", "Table"]
