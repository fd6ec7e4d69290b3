"""Finds the images that a request links to, and puts their bytes in the links' place."""

import asyncio
from collections.abc import Iterable

from inferry.core.chat import ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.openai import messages
from inferry.protocols.openai.responses import items
from inferry.protocols.openai.responses.body import ResponsesBody
from inferry.service.budget import Reservation


def has_parts(body: object) -> bool:
    """Whether a body is of a kind that can link to an image."""
    return isinstance(body, ResponsesBody) or bool(getattr(body, "messages", None))


def fill_linked_images(
    hosts: list[str], limits: Limits, body: object, reservation: Reservation
) -> None:
    """It blocks until all are downloaded, so call it in a thread that has no event loop."""
    param, parts = _placed_parts(body)
    linked = []
    for place, part in parts:
        link = part.link
        if link and link.url[:4].lower() == "http":
            linked.append((place, part, link))
    if not linked:
        return
    limits.enforce("images", len(linked), param, "images")

    from inferry.server.downloader import Downloader, FetchError  # Slow to import.

    downloader = Downloader(hosts, limits, reservation)
    for place, part, link in linked:
        try:
            data = asyncio.run(downloader.download(link.url))
        except FetchError as error:
            raise InvalidRequestError(f"cannot fetch {place}: {error}", param=place) from None
        part.image = ImageInput(data, None, link.detail or "auto", place)


def _placed_parts(body: object) -> tuple[str, Iterable[tuple[str, messages.Part]]]:
    """The field that holds the body's content, and each part of it with its place."""
    if not isinstance(body, ResponsesBody):
        return "messages", messages.placed_parts(getattr(body, "messages", None) or [])
    if isinstance(body.input, list):
        return "input", items.placed_parts(body.input)
    return "input", []
