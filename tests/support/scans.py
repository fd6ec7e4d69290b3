"""Scans with known text, and a model whose replies about them are scripted."""

import asyncio
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from inferry.batch import ItemError, Profile, Result
from inferry.documents.scan.reading import read_scan
from inferry.ocr import Page
from tests.support import pages

DOCTAGS = Profile.load("doctags")


class ScriptedRunner:
    """Stands in for a `Runner`. A reply is its text, or that and its finish reason."""

    def __init__(self, replies, profile):
        self.profile = profile
        self.replies = list(replies)
        self.asked = []

    async def run(self, checked):
        self.asked.append(checked.item)
        reply = self.replies.pop(0)
        text, finish_reason = reply if isinstance(reply, tuple) else (reply, "stop")
        error = ItemError("scripted", text, 500, None) if finish_reason == "error" else None
        return Result(
            text="" if error else text,
            token_count=10,
            logprobs=None,
            finish_reason=finish_reason,
            tries=1,
            error=error,
            metadata=None,
        )


def read(picture, *replies, profile=DOCTAGS):
    """The page, and the items that the model was sent. It must use up all the replies."""
    runner = ScriptedRunner(replies, profile)
    page = Page(number=1, width=picture.width, height=picture.height)
    asyncio.run(read_scan(runner, page, picture, render_at=None))
    assert not runner.replies
    return page, runner.asked


@cache
def printed(kind):
    """The top half of a page, which has all of its text, and its blocks."""
    picture, blocks = pages.picture(kind)
    return picture.crop((0, 0, picture.width, picture.height // 2)), blocks


def element(drawn, text=None, tag="text"):
    """The DocTags of a block of a page from `printed`."""
    sides = (pages.WIDTH, pages.HEIGHT / 2) * 2
    box = (round(500 * edge / side) for edge, side in zip(drawn.box, sides, strict=True))
    locations = "".join(f"<loc_{edge}>" for edge in box)
    return f"<{tag}>{locations}{drawn.text if text is None else text}</{tag}>"


def doctags(blocks):
    return "".join(map(element, blocks))


def grainy(picture):
    """Grey, soft and noisy."""
    levels = 25 + 0.85 * np.asarray(picture.convert("L").filter(ImageFilter.GaussianBlur(0.5)))
    levels += np.random.default_rng(0).normal(0, 4, levels.shape)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")


def aged_paper():
    """Yellowed, foxed, folded and stained, with a dark edge and some dust."""
    rng = np.random.default_rng(1)
    paper = Image.new("RGB", (700, 1000), (222, 200, 150))
    draw = ImageDraw.Draw(paper)
    draw.ellipse((380, 650, 760, 1030), (210, 184, 130), (185, 155, 100), 6)
    draw.line((0, 490, 700, 500), (195, 172, 125), 4)
    draw.rectangle((0, 0, 699, 999), outline=(160, 120, 70), width=10)
    for x, y, radius in rng.integers((40, 40, 2), (660, 960, 7), (25, 3)).tolist():
        draw.circle((x, y), radius, (150, 115, 70))
    levels = np.asarray(paper.filter(ImageFilter.GaussianBlur(3))) + rng.normal(
        0, 5, (1000, 700, 1)
    )
    for x, y in rng.integers(50, 650, (12, 2)).tolist():
        levels[y : y + 2, x : x + 2] = 60
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
