"""Downloads the URLs that a request names, from the hosts that the server was told it may."""

import asyncio
import functools
import ssl
import time
from collections.abc import Mapping

import httpx2

from inferry.core.limits import Limits
from inferry.service.budget import Reservation

MOST_REDIRECTS = 5
DEFAULT_PORTS = {"http": 80, "https": 443}


class FetchError(Exception):
    """A URL could not be downloaded. The message says why, and does not repeat the URL."""


class Downloader:
    """Downloads for one request. Together they may have `body_bytes`, and take `client_seconds`."""

    def __init__(
        self,
        hosts: list[str],
        connections: Mapping[str, asyncio.Semaphore],
        limits: Limits,
        reservation: Reservation,
    ) -> None:
        """`connections` has a semaphore for each allowed host, which all requests share."""
        self._connections = connections
        self._hosts = {host.lower() for host in hosts}
        self._limits = limits
        self._reservation = reservation
        self._deadline = time.monotonic() + limits.client_seconds
        self._size = 0

    async def download(self, url: str) -> bytes:
        try:
            # The client's own timeouts are for each read, so a host that drips bytes evades them.
            async with asyncio.timeout(self._deadline - time.monotonic()), _client() as client:
                return await self._follow_redirects(client, client.build_request("GET", url))
        except TimeoutError:
            limit = self._limits.describe("client_seconds")
            raise FetchError(f"it is too slow, and {limit}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            raise FetchError(str(error)[:500] or type(error).__name__) from None

    async def _follow_redirects(self, client: httpx2.AsyncClient, request: httpx2.Request) -> bytes:
        """The client could follow them itself, but it would read each one's body with no limit."""
        for _ in range(MOST_REDIRECTS + 1):
            async with self._connections[self._allowed_host(request.url)]:
                response = await client.send(request, stream=True, follow_redirects=False)
                try:
                    if response.status_code == 200:
                        return await self._read(response)
                    if response.next_request is None:
                        raise FetchError(f"its server answers {response.status_code}")
                    request = response.next_request
                finally:
                    await response.aclose()
        raise FetchError(f"it redirects more than {MOST_REDIRECTS} times")

    def _allowed_host(self, url: httpx2.URL) -> str:
        """The allowed host that a URL names.

        It checks the parsed URL that the client connects to, so the two cannot disagree.
        """
        if url.scheme not in DEFAULT_PORTS:
            raise FetchError("--allow-image-host allows only http and https")
        port = DEFAULT_PORTS[url.scheme] if url.port is None else url.port
        for host in (url.host, url.raw_host.decode()):  # An international name has two spellings.
            if f"{host}:{port}" in self._hosts:
                return f"{host}:{port}"
            if host in self._hosts and port == DEFAULT_PORTS[url.scheme]:
                return host
        raise FetchError(f"{url.scheme}://{url.host[:200]}:{port} is not in --allow-image-host")

    async def _read(self, response: httpx2.Response) -> bytes:
        pieces = []
        async for piece in response.aiter_raw():  # Never decompressed, so never larger than sent.
            self._size += len(piece)
            self._limits.enforce("body_bytes", self._size, "what was fetched", "bytes")
            self._reservation.grow(2 * len(piece), "the fetched images")
            pieces.append(piece)
        return b"".join(pieces)


def _client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        verify=_tls_context(),
        headers={"Accept-Encoding": "identity"},
        timeout=None,
        trust_env=False,  # A proxy from the environment is no allowed host.
        auth=httpx2.Auth(),  # It sends no credentials, not even those that a URL holds.
    )


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Made once, since it reads all of the system's certificates."""
    return ssl.create_default_context()
