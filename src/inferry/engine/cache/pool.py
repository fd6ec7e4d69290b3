"""The pool of pages, the blocks that are made of them, and how a block is found again."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from inferry.core.reports import CacheUse

MOST_SIBLINGS = 64  # Of the blocks that follow one prefix, only the newest are compared.


@dataclass(eq=False)
class Block:
    """Some pages with one group's keys and values for a block of tokens, or with one state.

    A sequence allocates it, and is its first holder. Once it is full it is published under the hash
    of its prefix, so that other sequences can find and hold it too. When the last of them releases
    it, a published block is cached until it is evicted, and any other is freed at once.

    Apart from that, a block of keys and values is offered for copying, even before it is full.
    """

    pages: list[int]
    index: "BlockIndex"
    holders: int = 1
    digest: bytes | None = None  # The hash under which it is published. It is then read-only.
    retained: bool = False  # Whether a sequence that keeps its cache has made or used it.
    branches: int = 0  # For a recurrent state: how many sequences have gone on from it.
    # For copying a block that begins as another must: the prefix before it, and its tokens so far.
    parent: bytes | None = None
    tokens: list[int] = field(default_factory=list)
    written: bool = False  # False until the step that computes those tokens has run.


class BlockIndex:
    """Finds one group's blocks by the prefixes that they stand for."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, Block] = {}
        self._by_parent: dict[bytes, dict[Block, None]] = {}

    def find(self, digest: bytes) -> Block | None:
        return self._by_digest.get(digest)

    def publish(self, block: Block, digest: bytes) -> Block:
        """Returns the block that stands for the prefix, which is an older one if there is any."""
        published = self._by_digest.setdefault(digest, block)
        published.digest = digest
        return published

    def withdraw(self, block: Block) -> None:
        """Undoes `publish`, so that the block's only holder may change it."""
        if block.digest is not None:
            del self._by_digest[block.digest]
        block.digest = None
        block.retained = False
        block.branches = 0

    def withdraw_all(self) -> None:
        for block in list(self._by_digest.values()):
            self.withdraw(block)

    def offer(self, block: Block, parent: bytes, tokens: list[int]) -> None:
        """Lets others copy a block, which need not be full, for as long as it exists."""
        block.parent = parent
        block.tokens = tokens
        block.written = False
        self._by_parent.setdefault(parent, {})[block] = None

    def closest(self, parent: bytes, tokens: list[int]) -> tuple[Block | None, int]:
        """The offered block that begins with most of these tokens, and their number."""
        best = None
        best_count = 0
        for block in islice(reversed(self._by_parent.get(parent, {})), MOST_SIBLINGS):
            count = _common_length(block.tokens, tokens)
            if count >= best_count:  # Of equals, the oldest is the likeliest to be written.
                best = block
                best_count = count
        return best, best_count

    def remove(self, block: Block) -> None:
        self.withdraw(block)
        if block.parent is not None:
            siblings = self._by_parent[block.parent]
            del siblings[block]
            if not siblings:
                del self._by_parent[block.parent]

    def is_empty(self) -> bool:
        return not (self._by_digest or self._by_parent)


class PagePool:
    """The pages that all groups share.

    Each page is in exactly one state: in a block that sequences hold, in a block that is cached
    for reuse, or free. Cached blocks are evicted as pages are needed, least recently used first.
    """

    def __init__(self, pages: int) -> None:
        self._size = pages
        self._free = list(range(pages))  # A heap: the lowest pages' memory is touched already.
        self._cached: OrderedDict[Block, None] = OrderedDict()
        self._cached_pages = 0

    @property
    def available(self) -> int:
        return len(self._free) + self._cached_pages

    def use(self) -> CacheUse:
        return CacheUse(self._size - self.available, self._cached_pages, len(self._free))

    def allocate(self, pages: int, index: BlockIndex) -> Block:
        """A new block, which the caller holds. That many pages must be available."""
        while len(self._free) < pages:
            self.evict(next(iter(self._cached)))
        return Block([heapq.heappop(self._free) for _ in range(pages)], index)

    def hold(self, block: Block) -> None:
        self._uncache(block)
        block.holders += 1

    def release(self, block: Block) -> None:
        """After its last holder, a published block is cached, and any other is freed."""
        block.holders -= 1
        if block.holders:
            return
        if block.digest is None:
            self._set_free(block)
        else:
            self._cached[block] = None
            self._cached_pages += len(block.pages)

    def touch(self, block: Block, *, retain: bool) -> None:
        """Counts a published block as just used."""
        if retain:
            block.retained = True
        if block in self._cached:
            self._cached.move_to_end(block)

    def evict(self, block: Block) -> None:
        """Frees a block if it is cached. One that is held, or is gone already, is left alone."""
        if self._uncache(block):
            self._set_free(block)

    def evict_all(self) -> None:
        for block in list(self._cached):
            self.evict(block)

    def _uncache(self, block: Block) -> bool:
        if block not in self._cached:
            return False
        del self._cached[block]
        self._cached_pages -= len(block.pages)
        return True

    def _set_free(self, block: Block) -> None:
        block.index.remove(block)
        for page in block.pages:
            heapq.heappush(self._free, page)


def _common_length(first: list[int], second: list[int]) -> int:
    for count, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return count
    return min(len(first), len(second))
