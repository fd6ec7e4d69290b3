"""Where each layer's keys and values, or its state, lie in the cache's pages."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from inferry import _native
from inferry.backends.native.panels import Bytes
from inferry.core.cache_layout import CacheGroup, CacheLayout

ALIGNMENT = 64
# Pages lie an odd multiple of this apart. Otherwise one head's keys, a page apart for each block,
# would all compete for the same few sets of the processor's caches.
PAGE_STAGGER = 8192
# A page size is judged by the memory for a text of this length.
TYPICAL_TOKENS = 4096
# Larger pages mean shorter page tables, which is worth this much more memory.
WASTE_ALLOWED = 1.05


@dataclass(frozen=True, eq=False)
class LayerCache:
    """What one layer keeps in each block of its group."""

    group: CacheGroup
    size: int  # In bytes.


class _Place(NamedTuple):
    page_in_block: int
    offset: int


class CachePlan:
    """Sorts layers into groups, and packs each group's layers into pages of one common size."""

    def __init__(self, layers: list[LayerCache]) -> None:
        self._groups: dict[CacheGroup, list[LayerCache]] = {}
        for layer in layers:
            self._groups.setdefault(layer.group, []).append(layer)
        self._capacity = self._choose_capacity()
        self.layout = self._layout_with(self._capacity)

    def bind(self, pool: Bytes) -> dict[LayerCache, _native.CachePart]:
        """Each layer's part of a pool, which has a row for each page."""
        parts = {}
        for number, layers in enumerate(self._groups.values()):
            pages = self.layout.groups[number].pages_per_block
            for layer, place in zip(layers, _pack(layers, self._capacity), strict=True):
                parts[layer] = _native.CachePart(pool, number, pages, *place, layer.size)
        return parts

    def filled_bytes(self) -> list[list[int]]:
        """For each group, how much of each page of a block its layers fill."""
        filled = []
        for layers in self._groups.values():
            places = zip(layers, _pack(layers, self._capacity), strict=True)
            ends = {place.page_in_block: place.offset + layer.size for layer, place in places}
            filled.append(list(ends.values()))
        return filled

    def _choose_capacity(self) -> int:
        """The bytes of a page that layers may fill."""
        largest = 0
        candidates: set[int] = set()
        for layers in self._groups.values():
            sizes = [_round_up(layer.size, ALIGNMENT) for layer in layers]
            largest = max(largest, *sizes)
            candidates.update(accumulate(sizes))
        if len(self._groups) == 1:
            return max(candidates)  # A block is then one page, with nothing wasted.
        # A page beyond the largest block of keys and values would only be part empty.
        most = largest
        for group, layers in self._groups.items():
            if group.kind != "recurrent":
                most = max(most, sum(_round_up(layer.size, ALIGNMENT) for layer in layers))
        costs = {
            size: self._cost_of(size) for size in candidates | {largest} if largest <= size <= most
        }
        acceptable = min(costs.values()) * WASTE_ALLOWED
        return max(size for size, cost in costs.items() if cost <= acceptable)

    def _cost_of(self, capacity: int) -> int:
        layout = self._layout_with(capacity)
        return layout.pages_to_keep(TYPICAL_TOKENS) * layout.page_bytes

    def _layout_with(self, capacity: int) -> CacheLayout:
        groups = []
        for group, layers in self._groups.items():
            pages = _pack(layers, capacity)[-1].page_in_block + 1
            groups.append(CacheGroup(group.kind, pages, group.window))
        page_bytes = _round_up(capacity, PAGE_STAGGER)
        if page_bytes // PAGE_STAGGER % 2 == 0:
            page_bytes += PAGE_STAGGER
        return CacheLayout(_native.BLOCK_TOKENS, page_bytes, groups)


def _pack(layers: list[LayerCache], capacity: int) -> list[_Place]:
    """Lays the layers one after another, and begins a new page where one does not fit."""
    places = []
    page = 0
    offset = 0
    for layer in layers:
        if offset + layer.size > capacity:
            page += 1
            offset = 0
        places.append(_Place(page, offset))
        offset += _round_up(layer.size, ALIGNMENT)
    return places


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
