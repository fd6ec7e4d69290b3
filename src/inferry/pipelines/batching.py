"""Chooses each batch from the items of all jobs. It touches no tensor."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from inferry.core.reports import is_background

SLACK = 8  # Tokens of padding that are cheaper than another batch,
GROWTH = 1.25  # and how much longer than its first a padded batch's items may be.
MOST_ITEMS = 1024


class Pending(NamedTuple):
    """An item that waits for the model."""

    group: Hashable  # Only items of one group can share a batch.
    size: int  # Its tokens, or their like.
    key: int  # Its job's.
    query: int
    item: int


class Batcher:
    """Jobs take turns to lead a batch, so a short query never waits for the end of a long job.

    Background jobs have turns only while there are no others.
    """

    def __init__(self, batch_size: int, pads: bool) -> None:
        self._batch_size, self._pads = batch_size, pads
        self._jobs: dict[int, deque[Pending]] = {}  # In the order of their turns.

    def add(self, key: int, items: list[Pending]) -> None:
        if items:
            ordered = deque(sorted(items, key=lambda item: (item.size, hash(item.group))))
            self._jobs[key] = ordered

    def remove(self, key: int) -> None:
        self._jobs.pop(key, None)

    def take(self) -> list[Pending]:
        if not self._jobs:
            return []
        turn = deque([key for key in self._jobs if not is_background(key)] or self._jobs)
        leader = turn[0]
        first = self._jobs[leader][0]
        batch: list[Pending] = []
        total = longest = 0
        while turn and len(batch) < MOST_ITEMS:
            item = self._jobs[key := turn.popleft()][0]
            cost = max(longest, item.size) * (len(batch) + 1) if self._pads else total + item.size
            if batch and (cost > self._batch_size or not self._fits(first, item)):
                continue
            batch.append(self._jobs[key].popleft())
            total, longest = cost, max(longest, item.size)
            if self._jobs[key]:
                turn.append(key)
            else:
                del self._jobs[key]
        if leader in self._jobs:
            self._jobs[leader] = self._jobs.pop(leader)
        return sorted(batch, key=lambda item: item.size)

    def _fits(self, first: Pending, item: Pending) -> bool:
        short, long = sorted((first.size, item.size))
        return item.group == first.group and not (self._pads and long > short * GROWTH + SLACK)
