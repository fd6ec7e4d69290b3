"""Puts the images that a request links to into its body."""

import asyncio
import threading
from collections import defaultdict
from functools import cached_property, partial

from inferry.core.chat import ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.fields import Body
from inferry.service.budget import Reservation


class ImageFetcher:
    """Downloads linked images, with a few connections at a time to each allowed host.

    It has an event loop of its own, and so its own threads for name lookups. A host that never
    answers therefore holds up only the requests that link to it.
    """

    def __init__(self, hosts: list[str], limits: Limits) -> None:
        self._hosts = hosts
        self._limits = limits
        self._connections: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, limits.fetches_per_host)
        )

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="inferry-fetch", daemon=True).start()
        return loop

    async def fill(self, body: Body, reservation: Reservation) -> None:
        """Fills in the body's `image_links`. Cancelling it ends the downloads."""
        filling = asyncio.run_coroutine_threadsafe(self._fill(body, reservation), self._loop)
        await asyncio.wrap_future(filling)

    async def _fill(self, body: Body, reservation: Reservation) -> None:
        links = body.image_links()
        if not links:
            return
        self._limits.enforce("images", len(links), links[0].param, "images")

        from inferry.server.downloader import Downloader, FetchError  # Slow to import.

        downloader = Downloader(self._hosts, self._connections, self._limits, reservation)
        for link in links:
            try:
                data = await downloader.download(link.url)
            except FetchError as error:
                message = f"cannot fetch {link.place}: {error}"
                raise InvalidRequestError(message, param=link.place) from None
            link.fill(ImageInput(data, None, link.detail, link.place))
