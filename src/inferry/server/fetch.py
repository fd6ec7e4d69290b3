"""Fetching an image's URL, from the hosts that the server was told it may."""

import http.client
import time
from collections.abc import Iterable
from urllib.parse import quote, urljoin, urlsplit

from inferry.core.chat import ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.protocols.openai import messages
from inferry.protocols.openai.responses import items
from inferry.protocols.openai.responses.body import ResponsesBody
from inferry.service.budget import Reservation

MOST_REDIRECTS = 5
PIECE_BYTES = 2**16
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def has_parts(body: object) -> bool:
    """Whether it is of a kind that can link to an image."""
    return isinstance(body, ResponsesBody) or bool(getattr(body, "messages", None))


def fill_linked_images(
    hosts: list[str], limits: Limits, body: object, reservation: Reservation
) -> None:
    fetcher = Fetcher(hosts, limits, reservation)
    if not isinstance(body, ResponsesBody):
        fetcher.fill("messages", messages.placed_parts(getattr(body, "messages", None) or []))
    elif isinstance(body.input, list):
        fetcher.fill("input", items.placed_parts(body.input))


class Fetcher:
    """For one request: its images together may be as large as a body, and take `client_seconds`."""

    def __init__(self, hosts: list[str], limits: Limits, reservation: Reservation) -> None:
        self._hosts, self._limits, self._reservation = (
            {host.lower() for host in hosts},
            limits,
            reservation,
        )
        self._deadline = time.monotonic() + limits.client_seconds
        self._size = 0

    def fill(self, param: str, parts: Iterable[tuple[str, messages.Part]]) -> None:
        linked = [
            (place, part, link)
            for place, part in parts
            if (link := part.link) and link.url[:4].lower() == "http"
        ]
        self._limits.enforce("images", len(linked), param, "images")
        for place, part, link in linked:
            try:
                part.image = ImageInput(self._fetch(link.url), None, link.detail or "auto", place)
            except (OSError, ValueError, http.client.HTTPException) as error:
                if isinstance(error, TimeoutError):
                    error = TimeoutError(
                        f"it is too slow, and {self._limits.describe('client_seconds')}"
                    )
                raise InvalidRequestError(f"cannot fetch {place}: {error}", param=place) from None

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _fetch(self, url: str) -> bytes:
        for _ in range(MOST_REDIRECTS + 1):
            parts = urlsplit(url)
            host, kind = parts.hostname or "", _CONNECTIONS.get(parts.scheme)
            port = parts.port or (kind.default_port if kind else 0)
            # A bare host allows only the scheme's own port.
            names = {f"{host}:{port}", *([host] if kind and port == kind.default_port else [])}
            if not kind or not names & self._hosts:
                raise ValueError(
                    f"{parts.scheme}://{host[:200]}:{port} is not in --allow-image-host"
                )
            connection = kind(host, port or None, timeout=self._seconds_left())
            try:
                target = parts.path + "?" * bool(parts.query) + parts.query
                connection.request("GET", quote(target or "/", safe="%/?&=:@+,;!$'()*"))
                response = connection.getresponse()
                if response.status == 200:
                    return self._read(response)
                if not (300 <= response.status < 400 and response.getheader("location")):
                    raise ValueError(f"its server answers {response.status}")
                url = urljoin(url, response.getheader("location"))
            finally:
                connection.close()
        raise ValueError(f"it redirects more than {MOST_REDIRECTS} times")

    def _read(self, response: http.client.HTTPResponse) -> bytes:
        pieces = []
        while self._seconds_left() and (piece := response.read1(PIECE_BYTES)):
            self._size += len(piece)
            self._limits.enforce("body_bytes", self._size, "what was fetched", "bytes")
            self._reservation.grow(2 * len(piece), "the fetched images")
            pieces.append(piece)
        return b"".join(pieces)
