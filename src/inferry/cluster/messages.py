"""What a command and its replicas say to each other, as MessagePack."""

import msgspec

from inferry.batch.profile import Settings
from inferry.batch.transport import Attempt
from inferry.batch_files.records import Row
from inferry.core.chat import ImageInput
from inferry.core.errors import Failure
from inferry.core.limits import Limits
from inferry.service.catalog import CatalogConfig


class Plan(msgspec.Struct, frozen=True):
    """What each replica serves."""

    offer: CatalogConfig
    limits: Limits
    memory: int | str | None  # Of each replica. By default they divide their node's.


class Share(msgspec.Struct, frozen=True):
    """What a replica has of its node."""

    cpus: float  # As Ray counts them.
    gpus: float
    replicas: int


class RowCall(msgspec.Struct, frozen=True, tag=True):
    """Gives a `Reply`."""

    row: Row
    sources: dict[str, str]  # Of its model: a relative path starts in the command's folder.


class PageCall(msgspec.Struct, frozen=True, tag=True):
    """Gives the reply's pieces, or a `Failure`."""

    image: ImageInput
    attempt: Attempt  # Without its image.
    settings: Settings


class TokenizeCall(msgspec.Struct, frozen=True, tag=True):
    """Gives the text's tokens, or a `Failure`."""

    text: str


Call = RowCall | PageCall | TokenizeCall


class Answer(msgspec.Struct, frozen=True):
    result: msgspec.Raw
    unable: str | None = None  # Why the model did not load here. On another node it may.
    crashed: bool = False  # Whether its worker died. The cause may be the call, or the node.
    fault: Failure | None = None  # The replica's own, in place of a result.
    warnings: list[str] = []
