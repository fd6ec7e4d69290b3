"""Who may ask: the Host, Origin and API key checks."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers

from inferry.protocols.base import KeyHeader
from inferry.protocols.errors import HttpError
from inferry.server.config import ServerOptions

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:/@\[\]]+?)\.?)(?::\d*)?")


def _host_name(authority: str) -> str:
    """The host, without its port and brackets."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else authority.lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: bytes) -> bytes:
    """A key's digest. All have one length, so comparing them shows nothing of the key's."""
    return hashlib.sha256(key).digest()


def _sent_key(headers: Headers, key_header: KeyHeader) -> bytes:
    """The key in this header. It is empty, which no real key is, if there is none."""
    key = headers.get(key_header.name, "")
    if key_header.scheme:
        scheme, _, key = key.partition(" ")
        if scheme.lower() != key_header.scheme.lower():
            return b""
    return key.strip().encode("latin-1")


class Guard:
    """The checks that a request must pass before its route sees it."""

    def __init__(self, options: ServerOptions) -> None:
        self._hosts = {"localhost", *map(_host_name, [options.host, *options.allow_hosts])}
        self.origins = [origin.lower().rstrip("/") for origin in options.allow_origins]
        self._key_digest: bytes | None = None
        if options.api_key:
            self._key_digest = _digest(options.api_key.encode(errors="surrogateescape"))

    def check_source(self, headers: Headers) -> None:
        """Keeps out web pages: one that points its own name at us, or one that just posts to us."""
        authority = headers.get("host", "localhost").lower()
        name = _host_name(authority)
        # Only a name can be rebound to our address, so any literal address is safe.
        if not (name in self._hosts or "*" in self._hosts or _is_address(name)):
            raise HttpError(
                403,
                "host_not_allowed",
                f"the Host {name[:200]!r} is not allowed; start the server with --allow-host",
            )
        origin = headers.get("origin", f"http://{authority}").lower()
        allowed = (f"http://{authority}", f"https://{authority}", *self.origins)
        if origin not in allowed and "*" not in self.origins:
            raise HttpError(
                403,
                "origin_not_allowed",
                f"the Origin {origin[:200]!r} is not allowed; start the server with --allow-origin",
            )

    def check_key(self, headers: Headers, key_headers: Sequence[KeyHeader]) -> None:
        if not self._key_digest:
            return
        for key_header in key_headers:
            if hmac.compare_digest(_digest(_sent_key(headers, key_header)), self._key_digest):
                return
        usual = key_headers[0]
        value = f"{usual.scheme} KEY" if usual.scheme else "KEY"
        raise HttpError(
            401,
            "invalid_api_key",
            f"the API key is missing or wrong; send it as `{usual.name}: {value}`",
            {"WWW-Authenticate": usual.scheme} if usual.scheme else {},
        )
