"""What a supervisor and a worker say to each other."""

import msgspec

from inferry.core.cache_layout import CacheLayout
from inferry.core.errors import Failure
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import StepReports
from inferry.core.results import ModelInfo


class Open(msgspec.Struct, frozen=True, tag=True):
    options: ModelOptions
    limits: Limits
    must_generate: bool = False  # It matters only to a model that has two kinds.


class Needs(msgspec.Struct, frozen=True, tag=True):
    """The answer to `Open`. The worker has taken no memory to speak of yet."""

    weight_bytes: int
    working_bytes: int
    cache: CacheLayout | None = None  # Only a model that generates text has these two.
    max_context: int = 0
    spared_bytes: int = 0  # How much less it can do with, by loading its parts in turn.
    overhead_bytes: int | None = None  # Its interpreter and tokenizer, if it knows them.
    has_two_kinds: bool = False  # Whether it can load either as an encoder or as a text model.


class Grant(msgspec.Struct, frozen=True, tag=True):
    """Lets the worker load. It answers with its `ModelInfo`."""

    context: int
    cache_pages: int
    threads: int
    size: int  # Its share of the budget.
    spares: bool = False  # Whether that is without its `spared_bytes`.


class Submit(msgspec.Struct, frozen=True, tag=True):
    key: int
    request: msgspec.Raw


class Cancel(msgspec.Struct, frozen=True, tag=True):
    key: int


class Dropped(msgspec.Struct, frozen=True, tag=True):
    """The answer to each `Cancel`, so that a stall shows even where every client has given up."""


class UseThreads(msgspec.Struct, frozen=True, tag=True):
    threads: int


class Trim(msgspec.Struct, frozen=True, tag=True):
    pass


class Stop(msgspec.Struct, frozen=True, tag=True):
    """Has the worker save what is worth keeping, and exit."""


class LoadFailed(msgspec.Struct, frozen=True, tag=True):
    failure: Failure


class Broken(msgspec.Struct, frozen=True, tag=True):
    """The last message of a worker that can no longer be trusted. It counts as a crash."""

    cause: str


Command = Open | Grant | Submit | Cancel | UseThreads | Trim | Stop
Notice = Progress | Needs | ModelInfo | LoadFailed | StepReports | Dropped | Broken
