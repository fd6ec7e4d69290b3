"""The target that spreads work over a Ray cluster."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence

import msgspec

from inferry.cluster.actors import CALLS_AT_ONCE
from inferry.cluster.connection import Cluster
from inferry.cluster.messages import ReplicaConfig, RowCall, TokenizeCall, VisionCall
from inferry.cluster.pool import ReplicaPool
from inferry.core.errors import Failure
from inferry.service.fingerprints import fingerprint
from inferry.system.concurrency import Gate
from inferry.targets.identity import catalog_fingerprints
from inferry.targets.records import Completion, Row, RowReply, VisionRequest
from inferry.targets.streaming import request_span, span_outcome


class ClusterTarget:
    """A `Target` whose replicas each run a `LocalTarget`.

    Its window has `per_replica` places for each live replica. Ray starts when it connects; or if
    it is `lazy`, only at the first request, for a caller that may turn out to have none.
    """

    takes_pixels = True

    def __init__(
        self,
        cluster: Cluster,
        config: ReplicaConfig,
        *,
        per_replica: int = CALLS_AT_ONCE,
        lazy: bool = False,
    ) -> None:
        self.window = Gate(per_replica)
        self._per_replica = per_replica
        self._lazy = lazy
        self._catalog = config.catalog
        self._pool = ReplicaPool(cluster, config, on_resize=self._resize_window)

    async def fingerprints(self, models: Sequence[str | None]) -> list[str | None]:
        """By this node's copies, so that a finished run need not join the cluster."""
        return await catalog_fingerprints(
            self._catalog, models, lambda _, options: fingerprint(options)
        )

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        async with self._pool.open():
            if not self._lazy:
                await self._pool.start()
            yield

    async def answer(self, row: Row) -> RowReply:
        sources = {}
        name = json.loads(row.body).get("model")
        if name and isinstance(name, str) and (options := self._catalog.options_for(name)):
            sources[name] = options.source
        reply: RowReply = await self._pool.call(RowCall(row, sources), RowReply)
        return reply

    async def complete(self, request: VisionRequest) -> Completion:
        with request_span(request) as attributes:
            completion: Completion = await self._pool.call(VisionCall(request), Completion)
            attributes |= span_outcome(completion)
        if failure := completion.failure:
            cause = Failure(failure.code, failure.message).exception()
            completion.failure = msgspec.structs.replace(failure, cause=cause)
        return completion

    async def tokenize(self, text: str) -> list[int]:
        """With the first model's tokenizer, and no special tokens added."""
        tokens: list[int] | Failure = await self._pool.call(TokenizeCall(text), list[int] | Failure)
        if isinstance(tokens, Failure):
            raise tokens.exception()
        return tokens

    def _resize_window(self, replicas: int) -> None:
        self.window.resize(self._per_replica * max(1, replicas))
