"""What an actor holds: a session, whose workers end with the actor's process."""

import asyncio
import contextlib
import logging
import logging.handlers
import queue

import msgspec

from inferry.api.session import Session, supervisor_of
from inferry.api.text import TextModel
from inferry.batch.local import LocalTransport
from inferry.batch.pacing import Pacer
from inferry.batch.transport import AttemptError, Piece
from inferry.batch_files.local import LASTING, LocalTarget
from inferry.batch_files.records import Reply
from inferry.chat.loop_guard import CONSTRAINED, LoopGuard
from inferry.cluster.messages import Answer, Call, PageCall, Plan, RowCall, Share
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

# These depend on a node's files, network, libraries or memory.
NODE_CODES = [kind.code for kind in LASTING if kind is not InvalidRequestError]


class _LocatedOffer(CatalogConfig, frozen=True):
    """A name means what it does where the command runs."""

    sources: dict[str, str] = msgspec.field(default_factory=dict)

    def options_for(self, name: str) -> ModelOptions | None:
        if self.others and name in self.sources and name not in self.named:
            return msgspec.structs.replace(self.others, source=self.sources[name])
        return super().options_for(name)


class Replica:
    def __init__(self, setup: bytes) -> None:
        plan, share = msgspec.msgpack.decode(setup, type=tuple[Plan, Share])
        threads = max(1, min(int(share.cpus), host.usable_cores() // share.replicas))

        def fit(options: ModelOptions) -> ModelOptions:
            return msgspec.structs.replace(options, threads=options.threads or threads)

        named, others = plan.offer.named, plan.offer.others
        self._offer = _LocatedOffer(
            {name: fit(named[name]) for name in named}, others and fit(others), trusted=True
        )
        memory = plan.memory or int(host.usable_memory() * SHARE_OF_MEMORY / share.replicas)
        self._session = Session(memory=memory, limits=plan.limits)
        self._supervisor = supervisor_of(self._session)
        self._rows = LocalTarget(Catalog(self._supervisor, self._offer))
        self._model = TextModel(self._supervisor, next(iter(named)))
        self._pacer: Pacer | None = None
        self._logged: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("inferry").addHandler(logging.handlers.QueueHandler(self._logged))

    async def answer(self, data: bytes) -> bytes:
        result, fault = None, None
        try:
            result = await self._run(msgspec.msgpack.decode(data, type=Call))
            if not self._supervisor.accepting:  # Its jobs were cancelled, and did not fail.
                raise ShutdownError("the node is shutting down")
        except Exception as error:
            fault = Failure.of(error)
        warnings = [self._logged.get().getMessage() for _ in range(self._logged.qsize())]
        packed = msgspec.Raw(msgspec.msgpack.encode(result))
        unable, crashed = None, False
        if isinstance(result, Reply | Failure):
            unable = result.message if result.code in NODE_CODES else None
            crashed = result.code == WorkerError.code
        return msgspec.msgpack.encode(Answer(packed, unable, crashed, fault, warnings))

    async def _run(self, call: Call) -> object:
        if isinstance(call, RowCall):
            self._offer.sources.update(call.sources)
            return await self._rows.answer(call.row)
        try:
            if isinstance(call, PageCall):
                return await self._read(call)
            found = await asyncio.to_thread(
                self._model.tokenize, call.text, add_special_tokens=False
            )
            return found.tokens
        except InferryError as error:
            return Failure.of(error)
        except AttemptError as error:
            return Failure(error.error.code, error.error.message, retry_after=error.after)
        except TimeoutError:
            return Failure("timeout", "the model made no progress within the profile's timeout")

    async def _read(self, call: PageCall) -> list[Piece]:
        """A reply travels whole, so that one that is lost leaves no trace.

        So it is here that a stall is timed, and a loop is stopped where the client would stop it.
        """
        attempt, settings = call.attempt._replace(image=call.image), call.settings
        self._pacer = self._pacer or Pacer(settings.concurrency, settings.timeout)
        guard = LoopGuard(CONSTRAINED if attempt.regex or attempt.json_schema else None)
        stream, pieces = LocalTransport(self._model, settings).stream(attempt), []
        async with self._pacer.flight() as flight, contextlib.aclosing(stream):
            async for piece in stream:
                pieces.append(piece)
                if piece.tokens or piece.finish_reason:
                    flight.progressed()
                if guard.is_looping(piece.text):
                    break
        return pieces
