"""Who holds which block of the cache, and which prefix each full block stands for."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice, takewhile

from inferry.core.reports import CacheUse

MOST_OFFERS = 64  # Only the newest are compared.


def chain(parent: bytes, tokens: list[int], pixels: bytes) -> bytes:
    """A block's hash covers every token and pixel up to its end, through its parent's hash."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes() + pixels, digest_size=16).digest()


class BlockCache:
    """Each block is in exactly one state: held by sequences, cached for reuse, or free."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._free = list(range(count))  # A heap: the lowest blocks' memory is touched already.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._offers: dict[bytes, dict[int, list[int]]] = {}  # Blocks' tokens, by parent.
        self._parent_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def use(self) -> CacheUse:
        return CacheUse(len(self._holders), len(self._cached), len(self._free))

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        blocks = []
        for digest in hashes:
            if digest not in self._block_of:
                break
            blocks.append(self._block_of[digest])
        return blocks

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def take(self) -> int:
        """An empty block. One must be available."""
        if not self._free:
            self._evict()
        block = heapq.heappop(self._free)
        self._holders[block] = 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        if self._block_of.setdefault(digest, block) == block:
            self._hash_of[block] = digest

    def offer(self, block: int, parent: bytes, tokens: list[int]) -> None:
        """Lets others copy a block, which need not be full, for as long as it is kept."""
        self._offers.setdefault(parent, {})[block], self._parent_of[block] = tokens, parent

    def closest(self, parent: bytes, tokens: list[int]) -> tuple[int, int]:
        """The offered block that begins with most of these tokens, and their number."""
        best = (-1, 0)
        for block, offered in islice(reversed(self._offers.get(parent, {}).items()), MOST_OFFERS):
            pairs = takewhile(lambda pair: pair[0] == pair[1], zip(offered, tokens, strict=False))
            if (count := sum(1 for _ in pairs)) >= best[1]:  # Of equals, the oldest.
                best = (block, count)
        return best

    def release(self, blocks: list[int], keep: bool = True) -> None:
        for block in reversed(blocks):  # So that a prefix is evicted after what follows it.
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if keep and block in self._hash_of:
                self._cached[block] = None
            else:
                self._set_free(block)

    def forget(self) -> None:
        """Frees every block that is kept only for reuse."""
        while self._cached:
            self._evict()

    def _evict(self) -> None:
        self._set_free(self._cached.popitem(last=False)[0])

    def _set_free(self, block: int) -> None:
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]
        if (parent := self._parent_of.pop(block, None)) is not None:
            del self._offers[parent][block]
            if not self._offers[parent]:
                del self._offers[parent]
        heapq.heappush(self._free, block)
