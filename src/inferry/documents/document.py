"""A document that has been read."""

import msgspec

from inferry.documents import markdown
from inferry.documents.records import Page

FORMAT_VERSION = 1


class Document(msgspec.Struct, kw_only=True):
    """The pages that were read from one file. As JSON, this record is the output format."""

    version: int = FORMAT_VERSION
    source: str | None  # The file's absolute path.
    sha256: str
    page_count: int
    pages: list[Page]  # Those that were asked for.

    @property
    def markdown(self) -> str:
        return self.to_markdown()

    def to_markdown(self, *, keep_headers: bool = False) -> str:
        """Running headers, footers and page numbers are left out, unless `keep_headers` is set."""
        return markdown.render(self.pages, keep_headers=keep_headers)

    @property
    def flagged(self) -> list[Page]:
        return [page for page in self.pages if page.flags]
