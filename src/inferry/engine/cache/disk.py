"""The cache's second tier, which moves blocks between the pool's pages and files."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from inferry.backends.base import CacheMemory
from inferry.backends.prompt_store import PromptStore
from inferry.core.cache_layout import RESUMABLE_BLOCKS
from inferry.engine.cache.base import GroupTable, is_in_memory, longest_common_prefix
from inferry.engine.cache.pool import Block
from inferry.system import checked_maps

SHORTEST_PREFIX = 1024  # In tokens. A shorter text never touches the disk.
PIECE_BYTES = 2**20  # The writer copies a block out of the pool so much at a time.
MOST_UNSAVED = 2**16  # Blocks that wait for the writer. If the disk hangs, further ones are lost.

log = logging.getLogger("inferry")


class _Entry(NamedTuple):
    """One group's block at one place of a sequence, which is one file."""

    table: GroupTable
    group: int  # Its place in the layout.
    blocks: int  # Where it ends.

    @property
    def name(self) -> str:
        return f"{self.table.hashes.of_prefix(self.blocks).hex()}-{self.group}"


class _Unsaved(NamedTuple):
    """All that the writer's thread needs of an entry."""

    name: str
    group: int
    block: Block | None  # Without one, a file can only be renewed.
    digest: bytes
    expires_at: float


@dataclass(eq=False)
class _Read:
    """One prefix on its way into the pool. Its blocks are held until it has ended."""

    tables: list[GroupTable]
    have: int  # The longest prefix that was in memory before it, in blocks,
    wanted: int  # and the one that will be.
    present: list[Block]
    incoming: dict[str, tuple[_Entry, Block]]  # By name.
    loaded: futures.Future[set[str]]  # The names of those that were whole.


@dataclass
class DiskProgress:
    """How far one sequence has come with the disk."""

    awaited: _Read | None = None
    saved: int = 0  # In blocks.
    expires_at: float = 0.0


class _EvictedError(Exception):
    """A block's pages were given to another while it was being saved."""


class DiskTier:
    """Saves and restores blocks in two threads, so that no step waits for a file's bytes.

    The writer holds no block and no copy of one. A published block is read-only, so it reads the
    pool itself, and gives up on a block that is evicted first. The reader fills blocks that no
    sequence knows, and `collect` publishes them, after which they are like any that are cached.

    The engine's thread calls every method.
    """

    def __init__(
        self, store: PromptStore, memory: CacheMemory, seconds: float, wake: Callable[[], None]
    ) -> None:
        """A prefix lasts for `seconds` after its last use. `wake` hears of work that has ended."""
        self._store = store
        self._memory = memory
        self._seconds = seconds
        self._wake = wake
        self._reader = futures.ThreadPoolExecutor(1, "inferry-cache-reader")
        self._writer = futures.ThreadPoolExecutor(1, "inferry-cache-writer")
        self._reads: list[_Read] = []
        self._unsaved: set[str] = set()  # The names that wait for the writer.
        self._unreadable: set[str] = set()  # So that a file which cannot be deleted is tried once.

    @property
    def is_busy(self) -> bool:
        """Whether a thread may still touch the pool's memory."""
        return bool(self._reads or self._unsaved)

    def start_reading(self, tables: list[GroupTable], progress: DiskProgress, limit: int) -> bool:
        """Reads the longest prefix within `limit` tokens. Returns false if there is no room."""
        sequence = tables[0].sequence
        if len(sequence.tokens) < SHORTEST_PREFIX:
            return True
        have, wanted = self._longest_prefixes(tables, limit // tables[0].layout.block_size)
        if wanted <= have:
            return True
        present = []
        missing = {}
        for group, table in enumerate(tables):
            for blocks in table.needed_to_resume(wanted):
                entry = _Entry(table, group, blocks)
                if block := table.find_ending_at(blocks):
                    present.append(block)
                else:
                    missing[entry.name] = entry
        for read in self._reads:
            if not read.incoming.keys().isdisjoint(missing):  # Another sequence has asked for it.
                progress.awaited = read
                return True

        pool = tables[0].pool
        for block in present:  # Or making room for the others might evict them.
            pool.hold(block)
        pages = sum(entry.table.group.pages_per_block for entry in missing.values())
        if pages + _pages_after(tables, wanted) > pool.available:
            for block in reversed(present):
                pool.release(block)
            return False
        incoming = {name: (entry, entry.table.new_block()) for name, entry in missing.items()}
        loaded = self._reader.submit(self._read, incoming)
        loaded.add_done_callback(lambda _: self._wake())
        progress.awaited = _Read(tables, have, wanted, present, incoming, loaded)
        self._reads.append(progress.awaited)
        return True

    def is_reading(self, progress: DiskProgress) -> bool:
        return progress.awaited in self._reads

    def collect(self) -> int:
        """Publishes what has been read, and returns how many tokens that spares."""
        tokens = 0
        while self._reads and self._reads[0].loaded.done():
            read = self._reads.pop(0)
            loaded = read.loaded.result()
            pool = read.tables[0].pool
            # Backwards, so that a prefix is evicted after what follows it.
            for name, (entry, block) in reversed(read.incoming.items()):
                if name in loaded:
                    entry.table.publish_block(block, entry.blocks)
                else:
                    self._unreadable.add(name)
                pool.release(block)
            for block in reversed(read.present):
                pool.release(block)
            gained = longest_common_prefix(read.tables, read.have, read.wanted) - read.have
            tokens += gained * read.tables[0].layout.block_size
        return tokens

    def drop_reads(self) -> None:
        """Returns once the reader has let go of the pool's memory."""
        futures.wait([read.loaded for read in self._reads])
        self._reads.clear()

    def save(self, tables: list[GroupTable], progress: DiskProgress, *, finished: bool) -> None:
        """Has a sequence's new blocks written, or renewed if they are on disk.

        It must be called between steps, when every published block has its contents.
        """
        sequence = tables[0].sequence
        if sequence.computed < SHORTEST_PREFIX or sequence.disk_cache_seconds == 0:
            return
        if not progress.saved:
            seconds = min(sequence.disk_cache_seconds or self._seconds, self._seconds)
            progress.expires_at = time.time() + seconds
        end = sequence.computed // tables[0].layout.block_size
        # Only at its end is it known from which of a reply's snapshots the next turn will go on.
        lasts_after = end - RESUMABLE_BLOCKS if finished else end
        entries = []
        for blocks in range(min(progress.saved, lasts_after) + 1, end + 1):
            for group, table in enumerate(tables):
                if blocks > lasts_after or table.is_worth_saving(blocks):
                    entries.append(_Entry(table, group, blocks))
        progress.saved = end
        self._queue(entries, progress.expires_at)

    def flush(self) -> None:
        """Returns once all that was saved has been written."""
        self._writer.submit(lambda: None).result()

    def _longest_prefixes(self, tables: list[GroupTable], most: int) -> tuple[int, int]:
        """The longest that memory has, and the longest with the disk's help, both in blocks."""

        @cache
        def is_anywhere(table: GroupTable, blocks: int) -> bool:
            if is_in_memory(table, blocks):
                return True
            name = _Entry(table, tables.index(table), blocks).name
            return name not in self._unreadable and self._store.has(name)

        have = longest_common_prefix(tables, 0, most)
        # A full group stops at its first missing block, which spares the others most look-ups.
        full_first = sorted(tables, key=lambda table: table.group.kind != "full")
        return have, longest_common_prefix(full_first, have, most, is_anywhere)

    def _queue(self, entries: list[_Entry], expires_at: float) -> None:
        queued = []
        for entry in entries:
            name = entry.name
            if name in self._unsaved or len(self._unsaved) >= MOST_UNSAVED:
                continue
            self._unsaved.add(name)
            block = entry.table.find_ending_at(entry.blocks)
            digest = entry.table.hashes.of_prefix(entry.blocks)
            # A block is of no use without those before it, so under the quota it must go first.
            own_expiry = expires_at - entry.blocks * 1e-5
            queued.append(_Unsaved(name, entry.group, block, digest, own_expiry))
        if queued:
            self._writer.submit(self._write_all, queued)

    def _read(self, incoming: dict[str, tuple[_Entry, Block]]) -> set[str]:
        """In the reader's thread. It goes on past a damaged file, so that all are deleted."""
        loaded = set()
        try:
            for name, (entry, block) in incoming.items():
                if self._store.read(name, self._memory.of_block(entry.group, block.pages)):
                    loaded.add(name)
        except Exception:
            log.exception("cannot read a cached prompt")
        return loaded

    def _write_all(self, queued: list[_Unsaved]) -> None:
        """In the writer's thread."""
        # What damaged weights have computed must not outlive them.
        weights_are_intact = checked_maps.find_changed() is None
        for unsaved in queued:
            try:
                if weights_are_intact:
                    self._write(unsaved)
            except _EvictedError:
                pass
            except Exception:
                log.exception("cannot write a cached prompt")
            self._unsaved.remove(unsaved.name)
        if not self._unsaved:
            self._wake()

    def _write(self, unsaved: _Unsaved) -> None:
        name, group, block, digest, expires_at = unsaved
        is_stored = self._store.renew(name, expires_at)
        if not is_stored and block and block.digest == digest:
            parts = self._memory.of_block(group, block.pages)
            pieces = _copy_while_published(parts, block, digest)
            is_stored = self._store.write(name, pieces, sum(map(len, parts)), expires_at)
        if is_stored:
            self._unreadable.discard(name)


def _copy_while_published(parts: list[memoryview], block: Block, digest: bytes) -> Iterator[bytes]:
    """A block loses its digest before its pages change, so no other's bytes can reach a file."""
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            piece = bytes(part[start : start + PIECE_BYTES])
            if block.digest != digest:
                raise _EvictedError
            yield piece


def _pages_after(tables: list[GroupTable], blocks: int) -> int:
    """What the rest of a prompt takes at once. With no room for that, a read would be wasted."""
    rest = tables[0].layout.blocks_for(tables[0].sequence.end) - blocks
    return rest * sum(table.group.pages_per_block for table in tables if table.group.kind == "full")
