"""Chooses each batch from the items of all jobs. It touches no tensor."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from inferry.core.reports import is_background

SLACK = 8  # Tokens of padding that are cheaper than another batch,
GROWTH = 1.25  # and how much longer than its first a padded batch's items may be.
MOST_ITEMS = 1024


class PendingItem(NamedTuple):
    """An item that waits for the model."""

    group: Hashable  # Only items of one group can share a batch.
    size: int  # Its tokens, or their like.
    key: int  # Its job's.
    input_index: int  # Which of the job's inputs it belongs to,
    item_index: int  # and which of that input's items it is.


class Batcher:
    """The queue of all jobs' items, from which the engine takes one batch at a time.

    Jobs take turns to lead a batch, so a short job never waits for the end of a long one.
    Background jobs have turns only while there are no others.
    """

    def __init__(self, batch_size: int, pads: bool) -> None:
        self._batch_size = batch_size
        self._pads = pads
        self._jobs: dict[int, deque[PendingItem]] = {}  # In the order of their turns.

    def add(self, key: int, items: list[PendingItem]) -> None:
        if items:
            ordered = deque(sorted(items, key=lambda item: (item.size, hash(item.group))))
            self._jobs[key] = ordered

    def remove(self, key: int) -> None:
        self._jobs.pop(key, None)

    def take(self) -> list[PendingItem]:
        """The next batch, shortest item first. Each job in turn adds an item, while one fits."""
        if not self._jobs:
            return []
        interactive = [key for key in self._jobs if not is_background(key)]
        turns = deque(interactive or self._jobs)
        leader = turns[0]
        first = self._jobs[leader][0]
        batch: list[PendingItem] = []
        cost = 0
        longest = 0
        while turns and len(batch) < MOST_ITEMS:
            key = turns.popleft()
            waiting = self._jobs[key]
            item = waiting[0]
            if self._pads:
                cost_with_item = max(longest, item.size) * (len(batch) + 1)
            else:
                cost_with_item = cost + item.size
            if batch and (cost_with_item > self._batch_size or not self._may_share(first, item)):
                continue  # This job has no more turns in this batch.
            batch.append(waiting.popleft())
            cost = cost_with_item
            longest = max(longest, item.size)
            if waiting:
                turns.append(key)
            else:
                del self._jobs[key]
        if leader in self._jobs:  # It goes to the back of the queue.
            self._jobs[leader] = self._jobs.pop(leader)
        return sorted(batch, key=lambda item: item.size)

    def _may_share(self, first: PendingItem, item: PendingItem) -> bool:
        if item.group != first.group:
            return False
        short, long = sorted((first.size, item.size))
        return not self._pads or long <= short * GROWTH + SLACK
