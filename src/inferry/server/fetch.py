"""Puts the images that a request links to into its body."""

import asyncio

from inferry.core.chat import ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.fields import Body
from inferry.service.budget import Reservation


def fill_linked_images(
    hosts: list[str], limits: Limits, body: Body, reservation: Reservation
) -> None:
    """Downloads a body's linked images. It blocks, so call it in a thread with no event loop."""
    links = body.image_links()
    if not links:
        return
    limits.enforce("images", len(links), links[0].param, "images")

    from inferry.server.downloader import Downloader, FetchError  # Slow to import.

    downloader = Downloader(hosts, limits, reservation)
    for link in links:
        try:
            data = asyncio.run(downloader.download(link.url))
        except FetchError as error:
            message = f"cannot fetch {link.place}: {error}"
            raise InvalidRequestError(message, param=link.place) from None
        link.fill(ImageInput(data, None, link.detail, link.place))
