"""What runs inside a Ray actor."""

import asyncio
import logging
import logging.handlers
import queue

import msgspec

from inferry.api.session import Session, supervisor_of
from inferry.api.text import TextModel
from inferry.cluster.messages import (
    NodeShare,
    ReplicaAnswer,
    ReplicaCall,
    ReplicaConfig,
    RowCall,
    VisionCall,
)
from inferry.core.errors import (
    Failure,
    InferryError,
    InvalidRequestError,
    ShutdownError,
    WorkerError,
)
from inferry.core.options import ModelOptions
from inferry.service.catalog import Catalog, CatalogConfig
from inferry.service.settings import SHARE_OF_MEMORY
from inferry.system import host
from inferry.targets.local import PERMANENT_LOAD_ERRORS, LocalTarget
from inferry.targets.records import Completion, RowReply, VisionRequest

# The errors that depend on a node's files, network, libraries or memory.
NODE_ERROR_CODES = [kind.code for kind in PERMANENT_LOAD_ERRORS if kind is not InvalidRequestError]


class _ReplicaCatalogConfig(CatalogConfig, frozen=True):
    """A catalog in which a model's name means what it does where the command runs."""

    sources: dict[str, str] = msgspec.field(default_factory=dict)

    def options_for(self, name: str) -> ModelOptions | None:
        if self.others and name in self.sources and self.served_name(name) not in self.named:
            return msgspec.structs.replace(self.others, source=self.sources[name])
        return super().options_for(name)

    def _whole_name(self, source: str) -> str:
        return self.sources.get(source, source)


class Replica:
    """One copy of the models: a session of its own, whose workers end with the actor's process."""

    def __init__(self, setup: bytes) -> None:
        config, share = msgspec.msgpack.decode(setup, type=tuple[ReplicaConfig, NodeShare])
        threads = max(1, min(int(share.cpus), host.usable_cores() // share.replicas))

        def with_threads(options: ModelOptions) -> ModelOptions:
            return msgspec.structs.replace(options, threads=options.threads or threads)

        named = {name: with_threads(options) for name, options in config.catalog.named.items()}
        others = with_threads(config.catalog.others) if config.catalog.others else None
        self._catalog_config = _ReplicaCatalogConfig(named, others, trusted=True)

        memory = config.memory or int(host.usable_memory() * SHARE_OF_MEMORY / share.replicas)
        self._session = Session(memory=memory, limits=config.limits)
        self._supervisor = supervisor_of(self._session)
        catalog = Catalog(self._supervisor, self._catalog_config)
        self._target = LocalTarget(catalog, pacing=config.pacing)
        self._first_model = TextModel(self._supervisor, next(iter(named)))

        # Warnings travel to the command with the next answer.
        self._logged: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("inferry").addHandler(logging.handlers.QueueHandler(self._logged))

    async def answer(self, call: bytes) -> bytes:
        """Takes a `ReplicaCall`, and gives a `ReplicaAnswer`."""
        result = None
        fault = None
        try:
            result = await self._run(msgspec.msgpack.decode(call, type=ReplicaCall))
            if not self._supervisor.accepting:  # Its jobs were cancelled, and did not fail.
                raise ShutdownError("the node is shutting down")
        except Exception as error:
            fault = Failure.of(error)
        code, message = _error_in(result)
        answer = ReplicaAnswer(
            msgspec.Raw(msgspec.msgpack.encode(result)),
            load_error=message if code in NODE_ERROR_CODES else None,
            crashed=code == WorkerError.code,
            fault=fault,
            warnings=[self._logged.get().getMessage() for _ in range(self._logged.qsize())],
        )
        return msgspec.msgpack.encode(answer)

    async def _run(self, call: ReplicaCall) -> object:
        if isinstance(call, RowCall):
            self._catalog_config.sources.update(call.sources)
            return await self._target.answer(call.row)
        if isinstance(call, VisionCall):
            return await self._complete(call.request)
        return await asyncio.to_thread(self._tokenize, call.text)

    async def _complete(self, request: VisionRequest) -> Completion:
        completion = await self._target.complete(request)
        if completion.failure:  # An exception cannot be sent.
            completion.failure = msgspec.structs.replace(completion.failure, cause=None)
        return completion

    def _tokenize(self, text: str) -> list[int] | Failure:
        try:
            return self._first_model.tokenize(text, add_special_tokens=False).tokens
        except InferryError as error:
            return Failure.of(error)


def _error_in(result: object) -> tuple[str | None, str | None]:
    """The code and the message of a result that reports an error."""
    if isinstance(result, Completion) and result.failure:
        return result.failure.code, result.failure.message
    if isinstance(result, RowReply | Failure):
        return result.code, result.message
    return None, None
