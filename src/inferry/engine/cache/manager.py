"""The cache manager, which is all that the scheduler knows of the cache."""

from dataclasses import dataclass, field

from inferry.core.cache_layout import CacheLayout
from inferry.core.reports import CacheUse
from inferry.engine.cache.attention import AttentionTable
from inferry.engine.cache.base import Extent, GroupTable, longest_common_prefix
from inferry.engine.cache.disk import DiskProgress, DiskTier
from inferry.engine.cache.hashes import BlockHashes
from inferry.engine.cache.pool import BlockIndex, PagePool
from inferry.engine.cache.recurrent import RecurrentTable
from inferry.engine.sequence import Sequence

WORTH_COPYING = 4  # Tokens. Copying a block costs less than computing one, but may mean a wait.

PageCopy = tuple[int, int]  # From one page to another.


@dataclass
class _SequenceCache:
    """One sequence's share of every group."""

    hashes: BlockHashes
    tables: list[GroupTable] = field(default_factory=list)  # In the order of the layout's groups.
    attention: list[AttentionTable] = field(default_factory=list)  # The same tables, by kind.
    recurrent: RecurrentTable | None = None
    published: int = 0  # Tokens that other sequences can find.
    has_waited: bool = False  # Whether it has let a step pass, to copy a block.
    disk: DiskProgress = field(default_factory=DiskProgress)


class CacheManager:
    """Owns the pages of all groups of layers, under one budget.

    The scheduler asks it four things: to `reuse_prefix`, to `reserve` room for a step, to `commit`
    the tokens that the step has settled, and to `release` a sequence.

    Tokens are published as soon as they are reserved, so that the later sequences of the same step
    can reuse them. Therefore a reserved step must run, or else the cache must be reset.

    With a `disk`, what is committed goes there too, and `read_prefix` brings it back.
    """

    def __init__(self, layout: CacheLayout, pages: int, disk: DiskTier | None = None) -> None:
        self.layout = layout
        self.pages = pages
        self._disk = disk
        self._pool = PagePool(pages)
        self._indexes = [BlockIndex() for _ in layout.groups]
        self._caches: dict[Sequence, _SequenceCache] = {}
        self._copies: dict[Sequence, list[PageCopy]] = {}

    def read_prefix(self, sequence: Sequence, limit: int) -> bool:
        """Starts to read what the disk has of a waiting sequence's first `limit` tokens.

        Returns false if there is no room for that. `reuse_prefix` finds it once it has been read.
        """
        if not self._disk:
            return True
        cache = self._cache_of(sequence)
        return self._disk.start_reading(cache.tables, cache.disk, limit)

    def is_reading(self, sequence: Sequence) -> bool:
        cache = self._caches.get(sequence)
        return bool(cache and self._disk and self._disk.is_reading(cache.disk))

    def reuse_prefix(self, sequence: Sequence, limit: int) -> bool:
        """Moves `sequence.computed` on, over as many of its first `limit` tokens as are cached.

        Returns false if the sequence should sit out this step, which computes more of them.
        """
        if not self.layout.paged:
            return True
        cache = self._cache_of(sequence)
        self._reuse_blocks(sequence, cache, limit)
        return self._reuse_part_of_block(sequence, cache, limit)

    def reserve(self, sequence: Sequence, end: int, draft_length: int = 0) -> bool:
        """Takes room to compute the sequence up to `end`, and a draft after that; or takes none."""
        cache = self._cache_of(sequence)
        extent = Extent(end, end + draft_length)
        if sum(table.pages_needed(extent) for table in cache.tables) > self._pool.available:
            return False
        for table in cache.attention:
            table.allocate(extent)
        if cache.recurrent:
            cache.recurrent.allocate(extent)
        self._publish(cache, end)
        return True

    def commit(self, sequence: Sequence) -> None:
        """After a step, makes `sequence.computed` tokens final, and drops the rest of a draft."""
        cache = self._commit(sequence)
        if self._disk:
            self._disk.save(cache.tables, cache.disk, finished=False)

    def release(self, sequence: Sequence, *, finished: bool) -> None:
        """Commits a sequence's last step, and lets go of its blocks.

        Those that it published stay cached while there is room. But a finished sequence that
        does not keep its cache takes with it whatever it alone added.
        """
        cache = self._commit(sequence)
        # A sequence ends only between steps. Within one, it may hold blocks that are unwritten.
        if finished and self._disk:
            self._disk.save(cache.tables, cache.disk, finished=True)
        for table in cache.attention:
            table.release()
        if cache.recurrent:  # Last, so that its snapshots are evicted last.
            cache.recurrent.release()
        cache.published = 0
        sequence.computed = 0
        self._copies.pop(sequence, None)
        if finished:
            del self._caches[sequence]
            if not sequence.keeps_cache:
                self._evict_unretained(cache.hashes.known)

    def page_tables(self, sequence: Sequence) -> list[list[int]]:
        return [table.page_table() for table in self._caches[sequence].tables]

    def state_ends(self, sequence: Sequence) -> list[int]:
        recurrent = self._caches[sequence].recurrent
        return recurrent.state_ends() if recurrent else []

    def tables_for_drafted(
        self, sequence: Sequence, position: int
    ) -> tuple[list[list[int]], list[int]]:
        """The page tables and state ends for a step with one reserved token of a draft."""
        cache = self._caches[sequence]
        recurrent = cache.recurrent
        if not recurrent:
            return self.page_tables(sequence), []
        states = recurrent.page_table_at(position)
        tables = [states if each is recurrent else each.page_table() for each in cache.tables]
        return tables, [position + 1]

    def take_copies(self) -> list[PageCopy]:
        """The pages to copy, in order, before the reserved step runs."""
        copies = [copy for own in self._copies.values() for copy in own]
        self._copies.clear()
        return copies

    def clear(self) -> None:
        """Frees every block that is kept only for reuse."""
        self._pool.evict_all()

    def reset(self) -> None:
        """Forgets every sequence and block, in whatever state an error has left them."""
        if self._disk:
            self._disk.drop_reads()
        for index in self._indexes:
            index.withdraw_all()  # So that none is saved while its pages are used again.
        self._pool = PagePool(self.pages)
        self._indexes = [BlockIndex() for _ in self.layout.groups]
        self._caches.clear()
        self._copies.clear()

    def use(self) -> CacheUse:
        return self._pool.use()

    def is_empty(self) -> bool:
        """Whether it remembers no sequence and no prefix."""
        return not self._caches and all(index.is_empty() for index in self._indexes)

    def _cache_of(self, sequence: Sequence) -> _SequenceCache:
        if cache := self._caches.get(sequence):
            return cache
        cache = _SequenceCache(BlockHashes(sequence, self.layout.block_size))
        for group, index in zip(self.layout.groups, self._indexes, strict=True):
            arguments = (self.layout, group, self._pool, index, sequence, cache.hashes)
            if group.kind == "recurrent":
                cache.recurrent = RecurrentTable(*arguments)
                cache.tables.append(cache.recurrent)
            else:
                cache.attention.append(AttentionTable(*arguments))
                cache.tables.append(cache.attention[-1])
        self._caches[sequence] = cache
        return cache

    def _commit(self, sequence: Sequence) -> _SequenceCache:
        cache = self._cache_of(sequence)
        self._publish(cache, sequence.computed)
        for table in cache.tables:
            table.commit(sequence.computed)
        return cache

    def _reuse_blocks(self, sequence: Sequence, cache: _SequenceCache, limit: int) -> None:
        size = self.layout.block_size
        have = sequence.computed // size
        blocks = longest_common_prefix(cache.attention, have, limit // size)
        if cache.recurrent:
            if cache.attention and blocks > have:
                cache.recurrent.branch_point = blocks * size
            blocks = longest_common_prefix(cache.tables, have, blocks)
        if blocks > have:
            for table in cache.tables:
                table.adopt(have, blocks)
            sequence.computed = cache.published = blocks * size

    def _reuse_part_of_block(self, sequence: Sequence, cache: _SequenceCache, limit: int) -> bool:
        """Copies the block that begins as the sequence's next one does, in every group."""
        size = self.layout.block_size
        start = sequence.computed
        # No recurrent state is saved inside a block, and `closest_block` compares no pixels.
        if start % size or cache.recurrent or sequence.tiles_within(start, start + size):
            return True
        place = start // size
        # Never a whole block, which would be published even if its copy were called off.
        tokens = sequence.tokens[start : min(start + size - 1, limit)]
        sources = []
        for table in cache.attention:
            source, count = table.closest_block(place, tokens)
            if source is None or count < WORTH_COPYING:
                return True
            sources.append(source)
            tokens = tokens[:count]
        if not all(source.written for source in sources):
            if cache.has_waited:  # It waits only once, because the block's owner may leave.
                return True
            cache.has_waited = True
            return False

        for source in sources:  # Or making room for one copy might evict the source of another.
            self._pool.hold(source)
        if sum(table.pages_missing_at(place) for table in cache.attention) <= self._pool.available:
            copies = self._copies.setdefault(sequence, [])
            for table, source in zip(cache.attention, sources, strict=True):
                copies += zip(source.pages, table.own_block(place).pages, strict=True)
            sequence.computed += len(tokens)
        for source in sources:
            self._pool.release(source)
        return True

    def _publish(self, cache: _SequenceCache, end: int) -> None:
        if self.layout.paged and end > cache.published:
            for table in cache.tables:
                table.publish(cache.published, end)
            cache.published = end

    def _evict_unretained(self, digests: list[bytes]) -> None:
        for index in self._indexes:
            for digest in digests:
                block = index.find(digest)
                if block and not block.retained:
                    self._pool.evict(block)
