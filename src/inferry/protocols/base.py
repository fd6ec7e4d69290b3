"""The contract between a protocol and the server. docs/adding-a-protocol.md has an example."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from starlette.responses import Response

from inferry.core.events import Update
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Body, FieldRules, Json

CallT = TypeVar("CallT", contravariant=True)


class Route(NamedTuple, Generic[CallT]):
    """A method and a path, with the function that answers them.

    The server's router, batch rows and /docs all read these. The handler takes a `Call`, and its
    docstring describes the route to users.
    """

    method: str
    path: str  # `{name}` matches one segment, and `{name:path}` any number.
    handler: Callable[[CallT], Awaitable[Response]]
    body: type[Body] | None = None
    public: bool = False  # Whether it needs no API key.
    produces: tuple[str, ...] = ("application/json",)
    in_batches: bool = False  # Whether a batch's rows may name it.
    # Refuses the path's parameters before a body is read, or a batch is begun.
    check_path: Callable[[Mapping[str, str]], object] | None = None


class KeyHeader(NamedTuple):
    """A header in which a client may send the API key."""

    name: str
    scheme: str | None = None  # The word before the key, if there is one.


BEARER = KeyHeader("Authorization", "Bearer")
X_API_KEY = KeyHeader("X-Api-Key")


class Protocol(ABC):
    """One HTTP API: its routes, how its bodies are read, where its key comes, and its errors.

    A request belongs to the protocol with the longest prefix of its path. So even one that reaches
    no route, as with a wrong key or an unknown path, is refused in that protocol's shape.
    """

    path_prefixes: tuple[str, ...]  # Whole segments, as in "/v1/messages". They cover its routes.
    routes: Sequence[Route[Any]]
    key_headers: tuple[KeyHeader, ...]  # The right key in any one of them is enough.
    field_rules = FieldRules()  # For the fields that its bodies do not declare.

    @abstractmethod
    def error_body(self, error: ErrorDetails) -> Json:
        """The body of a reply with the status `error.status`."""

    @abstractmethod
    def error_schema(self) -> Json:
        """The JSON schema of that body, for /openapi.json."""


class StreamWriter(ABC):
    """The writer of one streamed reply. It chooses every byte, framing included.

    It is asked for `opening`, then `write` for each of the job's updates, then `ending`. Any of its
    methods may return no bytes.
    """

    media_type: str
    keep_alive_seconds: float = 15  # Proxies close a stream that is silent through a long prefill.

    def opening(self) -> bytes:
        """What follows the headers, once the worker has found the request valid."""
        return b""

    @abstractmethod
    def write(self, update: Update) -> bytes: ...

    def keep_alive(self) -> bytes:
        """What to send after each `keep_alive_seconds` in which nothing was written."""
        return b""

    @abstractmethod
    def ending(self, error: ErrorDetails | None) -> bytes:
        """What closes the stream. The status has been sent, so a job's error can only go here."""
