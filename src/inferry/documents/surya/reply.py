"""Tells which of Surya's formats a reply has, and reads it."""

import re

from inferry.batch.records import Result
from inferry.documents.confidence import Confidence
from inferry.documents.records import Block
from inferry.documents.surya.layout import is_layout, read_layout
from inferry.documents.surya.page import has_markup, read_page


def parse(result: Result) -> list[Block]:
    """The blocks of a reply to any of Surya's prompts. Their boxes run from 0 to 1000."""
    return read_blocks(result.text, Confidence(result))


def recognizes(text: str) -> bool:
    return has_markup(text) or is_layout(text, *_within_fence(text))


def read_blocks(text: str, confidence: Confidence) -> list[Block]:
    start, end = _within_fence(text)
    if is_layout(text, start, end):
        return read_layout(text, confidence)
    return read_page(text, start, end, confidence)


def _within_fence(text: str) -> tuple[int, int]:
    """Where the reply starts and ends, without any Markdown fence around it or its end token."""
    end = len(re.sub(r"<\|(?:im_end|endoftext)[|!]>$", "", text.rstrip()))
    if fence := re.match(r"\s*```\w*\n", text):
        return fence.end(), max(fence.end(), len(text[:end].rstrip().removesuffix("```")))
    return 0, end
