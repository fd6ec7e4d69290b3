"""What a command and its replicas say to each other, as MessagePack."""

import msgspec

from inferry.core.errors import Failure
from inferry.core.limits import Limits
from inferry.service.catalog import CatalogConfig
from inferry.targets.local import ROW_PACING
from inferry.targets.pacing import Pacing
from inferry.targets.records import Row, VisionRequest


class ReplicaConfig(msgspec.Struct, frozen=True):
    """What each replica serves, and within which limits."""

    catalog: CatalogConfig
    limits: Limits
    memory: int | str | None  # Each replica's budget. By default they divide their node's.
    pacing: Pacing = ROW_PACING  # Only a replica can tell a stall from a long reply.


class NodeShare(msgspec.Struct, frozen=True):
    """The part of its node that one replica has."""

    cpus: float  # As Ray counts them.
    gpus: float
    replicas: int  # How many share the node.


class RowCall(msgspec.Struct, frozen=True, tag=True):
    """Asks for a row's `RowReply`."""

    row: Row
    # From the row's model to its source. A relative path starts in the command's folder, which
    # the replica does not know.
    sources: dict[str, str]


class VisionCall(msgspec.Struct, frozen=True, tag=True):
    """Asks for a `Completion`. It travels whole, so a replica that is lost leaves no half reply."""

    request: VisionRequest


class TokenizeCall(msgspec.Struct, frozen=True, tag=True):
    """Asks for a text's tokens, or the `Failure` that prevents them."""

    text: str


ReplicaCall = RowCall | VisionCall | TokenizeCall


class ReplicaAnswer(msgspec.Struct, frozen=True):
    """A call's result, with what the pool must know to decide whether to try another node."""

    result: msgspec.Raw
    load_error: str | None = None  # Why the model did not load here. On another node it may.
    crashed: bool = False  # Whether its worker died. The cause may be the call, or the node.
    fault: Failure | None = None  # A failure of the replica itself, in place of a result.
    warnings: list[str] = []
