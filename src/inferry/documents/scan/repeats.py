"""Takes out what a reply said more often than the page does."""

import re

import msgspec

from inferry.documents.records import Block
from inferry.documents.scan.coverage import Region

LONGEST_REPEAT = 60  # Words.
SHORTEST_REPEAT = 3  # "That that" is no loop.
_WORD = re.compile(r"\S+\s*")


def without_repeats(region: Region, covered: list[Block]) -> Region | None:
    """The region with each thing said once, if that fits its ink better.

    `covered` are the page's blocks that have ink of their own. Alike lines on the page all have,
    so they never come here.
    """
    said = {block.text for block in covered}
    blocks = []
    for block in region.blocks:
        if block.text and block.text in said:
            continue
        said.add(block.text)
        text = block.text if block.table else _say_once(block.text)
        blocks.append(msgspec.structs.replace(block, text=text))
    if [each.text for each in blocks] == [each.text for each in region.blocks]:
        return None
    mended = Region(region.lines, blocks)
    return mended if mended.misfit < region.misfit else None


def _say_once(text: str) -> str:
    """Drops each run of words that is a copy of the run just before it."""
    spaced = _WORD.findall(text)
    words = [word.rstrip() for word in spaced]
    kept = []
    position = 0
    while position < len(words):
        copied = _copied_words(words, position)
        if not copied:
            kept.append(spaced[position])
        position += copied or 1
    return text if len(kept) == len(words) else "".join(kept).rstrip()


def _copied_words(words: list[str], position: int) -> int:
    """How many words from here on repeat those before them, in whole runs."""
    for length in range(1, min(LONGEST_REPEAT, position) + 1):
        end = position
        while words[end : end + length] == words[position - length : position]:
            end += length
        if end - position >= SHORTEST_REPEAT:
            return end - position
    return 0
