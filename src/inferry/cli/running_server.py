"""How a command talks to a server that is running."""

import contextlib
from typing import Annotated, Any

from typer import Option

from inferry.core import checks
from inferry.core.errors import InferryError

TIMEOUT_SECONDS = 30  # A worker that is unloaded may first write its cached prompts.

Url = Annotated[
    str | None, Option(envvar="INFERRY_URL", metavar="ADDRESS", help="The server's address.")
]
Port = Annotated[int, Option(metavar="N", help="Its port, if it is on this machine.")]


class RunningServer:
    """An Inferry server, at the address that a command's flags give."""

    def __init__(self, url: str | None, port: int, api_key: str | None) -> None:
        self._base = (url or f"http://127.0.0.1:{port}").rstrip("/").removesuffix("/v1")
        if not self._base.startswith(("http://", "https://")):
            checks.refuse("url", "an address that begins with http:// or https://", self._base)
        self._headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}

    def ask(self, path: str, expected_key: str, body: object = None) -> Any:
        """The route's JSON. One that lacks `expected_key` comes from some other kind of server."""
        import json

        status, data = self._send(path, None if body is None else json.dumps(body))
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reply = json.loads(data)
            if status != 200:
                raise InferryError(f"{self._base} refuses: {reply['error']['message']}")
            if isinstance(reply, dict) and expected_key in reply:
                return reply
        raise InferryError(f"what answers at {self._base} is no Inferry server")

    def _send(self, path: str, body: str | None) -> tuple[int, bytes]:
        """No proxy and no redirect, so that the key goes only where the user said."""
        import http.client
        from urllib.parse import urlsplit

        headers = self._headers | ({"Content-Type": b"application/json"} if body else {})
        try:
            parts = urlsplit(self._base)
            connection: http.client.HTTPConnection
            if parts.scheme == "https":
                connection = http.client.HTTPSConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
            else:
                connection = http.client.HTTPConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
            connection.request("POST" if body else "GET", parts.path + path, body, headers)
            with connection.getresponse() as response:
                return response.status, response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InferryError(f"no server answers at {self._base}: {error}") from None
