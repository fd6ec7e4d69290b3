"""Names a file that is no image which we read, from its bytes, and says what to do with it."""

import contextlib
import re
import zipfile
from typing import BinaryIO, NamedTuple

HEAD_BYTES = 2048
_AS_PNG = "save it as a PNG or a JPEG"
_UNPACK = "unpack it first"


class FileType(NamedTuple):
    """A kind of file, such as "a Word document", and how to make one that can be read."""

    name: str
    advice: str
    becomes_a_pdf: bool = False  # Then the advice is no help where only an image will do.

    def __str__(self) -> str:
        return f"{self.name}; {self.advice}"


def _document(name: str, advice: str = "export it as a PDF") -> FileType:
    return FileType(name, advice, becomes_a_pdf=True)


_ZIP = FileType("a ZIP archive", _UNPACK)
_TEXT = _document("a text file", "read it as it is, or export it as a PDF")
_BY_HEAD = {
    rb"%PDF-": FileType("a PDF, and not an image", "read it with OCR, or save a page as a PNG"),
    rb"\xd0\xcf\x11\xe0": _document("an older or encrypted Microsoft Office file"),
    rb"\{\\rtf": _document("an RTF document"),
    rb"%!PS|\xc5\xd0\xd3\xc6": _document(
        "a PostScript file", "convert it to a PDF, as ps2pdf does"
    ),
    rb"AT&TFORM": _document("a DjVu document", "convert it to a PDF, as ddjvu does"),
    rb".{60}BOOKMOBI": _document("a Kindle book", "convert it to a PDF"),
    rb"\xff\x0a|\0\0\0\x0cJXL ": FileType("a JPEG XL image", _AS_PNG),
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": FileType("a JPEG 2000 image", _AS_PNG),
    rb"8BPS": FileType("a Photoshop image", _AS_PNG),
    rb"\0\0\x01\0[^\0]\0": FileType("an icon", _AS_PNG),
    rb".{4}ftypcrx |FUJIFILMCCD-RAW": FileType("a camera's raw photograph", _AS_PNG),
    rb".{4}ftypM4A |ID3|OggS|fLaC|RIFF.{4}WAVE": FileType("a sound file", "give an image instead"),
    rb".{4}ftyp(isom|iso\d|mp4\d|qt  |M4V |3gp)|\x1a\x45\xdf\xa3|RIFF.{4}AVI ": FileType(
        "a video", "save one of its frames as a PNG"
    ),
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar": FileType(
        "an archive or a compressed file", _UNPACK
    ),
    rb"version https://git-lfs": FileType("a Git LFS pointer", "fetch the file with git lfs pull"),
    rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html)": _document(
        "a web page", "print it to a PDF, or download again the file that it stands for"
    ),
    rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg\b": FileType("an SVG drawing", _AS_PNG),
}
# Most formats of documents are ZIP archives, which differ in the names that they hold.
_BY_MEMBER = {
    "word/": _document("a Word document"),
    "xl/": _document("an Excel workbook"),
    "ppt/": _document("a PowerPoint presentation"),
    "META-INF/container.xml": _document("an EPUB book", "convert it to a PDF"),
    "content.xml": _document("an OpenDocument file"),
    "Index/Document.iwa": _document("a Pages, Numbers or Keynote file"),
    "Documents/1/FixedDoc": _document("an XPS document", "print it to a PDF"),
}
_HEIC = re.compile(rb".{4}ftyp(?:hei[cxms]|hev[cxms]|m[is]f1(?!.{4,24}avi[fs]))", re.S)


def is_heic(head: bytes) -> bool:
    return bool(_HEIC.match(head))


def identify(file: BinaryIO) -> FileType | None:
    """None for a file that is not of any kind that we know."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        return _identify_archive(file)
    for pattern, kind in _BY_HEAD.items():
        if re.match(pattern, head, re.S):
            return kind
    is_text = b" " in head and not re.search(rb"[\x00-\x08\x0e-\x1a]", head)
    return _TEXT if is_text else None


def _identify_archive(file: BinaryIO) -> FileType:
    with contextlib.suppress(Exception), zipfile.ZipFile(file) as archive:  # It may be damaged.
        names = archive.namelist()
        for start, kind in _BY_MEMBER.items():
            if any(name.startswith(start) for name in names):
                return kind
    return _ZIP
