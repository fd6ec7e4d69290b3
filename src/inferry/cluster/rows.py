"""Batch rows for a cluster's replicas."""

import contextlib
import json
from collections.abc import AsyncIterator

from inferry.batch_files.records import Reply, Row
from inferry.cluster.actors import CALLS_AT_ONCE
from inferry.cluster.connection import Cluster
from inferry.cluster.messages import Plan, RowCall
from inferry.cluster.pool import Pool

SPARE_REPLICAS = 16  # A run's window is fixed, so it leaves room for nodes that join.


class ClusterTarget:
    def __init__(self, cluster: Cluster, plan: Plan) -> None:
        self._pool, self._offer = Pool(cluster, plan), plan.offer

    @property
    def window(self) -> int:
        return CALLS_AT_ONCE * (self._pool.size + SPARE_REPLICAS)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        async with self._pool.open():
            await self._pool.start()
            yield

    async def answer(self, row: Row) -> Reply:
        name = json.loads(row.body).get("model")
        options = self._offer.options_for(name) if name and isinstance(name, str) else None
        call = RowCall(row, {name: options.source} if options else {})
        reply: Reply = await self._pool.call(call, Reply)
        return reply
