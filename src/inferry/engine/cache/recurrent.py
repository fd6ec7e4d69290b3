"""The cache of recurrent layers."""

from collections import deque
from dataclasses import dataclass, field

from inferry.core.cache_layout import RESUMABLE_BLOCKS, SNAPSHOT_INTERVAL, snapshots_within
from inferry.engine.cache.base import NO_PAGE, Extent, GroupTable
from inferry.engine.cache.pool import Block


@dataclass(eq=False)
class RecurrentTable(GroupTable):
    """A sequence's recurrent state, which has a fixed size and sums up all its tokens.

    A state cannot be wound back, so a prefix can be resumed only where a snapshot was published.
    For the same reason a step saves the state after each drafted token, and `commit` picks one.
    """

    # Where the sequence parts from a cached one. A third is likely to part there too.
    branch_point: int = 0
    _length: int = 0
    _current: Block | None = None  # The state at that length.
    _saves: dict[int, Block] = field(default_factory=dict)  # The step's states, by their lengths.
    _reply_snapshots: deque[Block] = field(default_factory=deque)

    def longest_prefix(self, have: int, most: int) -> int:
        for blocks in range(most, have, -1):
            if self._find_ending_at(blocks):
                return blocks
        return have

    def adopt(self, have: int, blocks: int) -> None:
        for earlier in range(have + 1, blocks):
            is_regular = earlier * self.layout.block_size % SNAPSHOT_INTERVAL == 0
            if is_regular and (snapshot := self._find_ending_at(earlier)):
                self._touch(snapshot)  # It would serve an edit.
        snapshot = self._find_ending_at(blocks)
        assert snapshot
        self._touch(snapshot)
        self.pool.hold(snapshot)
        self._release_states()
        self._length = blocks * self.layout.block_size
        self._current = snapshot

    def pages_needed(self, extent: Extent) -> int:
        blocks = len(self._unsaved_lengths(extent))
        if blocks and self._can_update_in_place():
            blocks -= 1
        if extent.draft_end > extent.end:
            # A draft is not worth evicting the sequence's own snapshots.
            blocks += snapshots_within(extent.end)
        return blocks * self.group.pages_per_block

    def allocate(self, extent: Extent) -> None:
        for length in self._unsaved_lengths(extent):
            if self._current and self._can_update_in_place():
                self.pool.hold(self._current)
                self._saves[length] = self._current
            else:
                self._saves[length] = self._new_block()

    def publish(self, start: int, end: int) -> None:
        """Takes the snapshots that are due, with pages of their own where there is room."""
        for blocks in range(start // self.layout.block_size + 1, end // self.layout.block_size + 1):
            length = blocks * self.layout.block_size
            if length > self.sequence.prompt_length:
                self._refresh_prompt_snapshots()
            if self._is_lasting(length):
                self._take_snapshot(blocks)
            elif self._is_near(length, len(self.sequence.tokens)):
                # The reply may end at any time, so its newest snapshots replace its older ones.
                if snapshot := self._take_snapshot(blocks):
                    self._reply_snapshots.append(snapshot)
                if len(self._reply_snapshots) > RESUMABLE_BLOCKS:
                    self.pool.evict(self._reply_snapshots.popleft())

    def commit(self, length: int) -> None:
        if not self._saves:
            return
        kept = self._saves.pop(length)
        self._release_states()
        self._length = length
        self._current = kept

    def release(self) -> None:
        """The other groups' blocks are of no use without a snapshot, so some must outlast them.

        The rest stay older, and so the snapshots are thinned before a prefix is cut short.
        """
        length = self._length
        self._release_states()
        size = self.layout.block_size
        for blocks in range(1, length // size + 1):
            is_sparse = blocks * size % (2 * SNAPSHOT_INTERVAL) == 0
            is_last = self._is_near(blocks * size, length)
            ends_prompt = self._is_near(blocks * size, self.sequence.prompt_length)
            if (is_sparse or is_last or ends_prompt) and (snapshot := self._find_ending_at(blocks)):
                self._touch(snapshot)

    def page_table(self) -> list[int]:
        absent = [NO_PAGE] * self.group.pages_per_block
        pages = list(self._current.pages) if self._current else absent
        for length in self.state_ends():
            pages += self._saves[length].pages
        return pages

    def state_ends(self) -> list[int]:
        return sorted(self._saves)

    def _release_states(self) -> None:
        if self._current:
            self.pool.release(self._current)
        for length in sorted(self._saves):  # So that older snapshots are evicted first.
            self.pool.release(self._saves[length])
        self._length = 0
        self._current = None
        self._saves = {}

    def _unsaved_lengths(self, extent: Extent) -> list[int]:
        """The lengths from which the sequence may go on after the step, and which lack a block."""
        lengths = range(max(extent.end, self._length + 1), extent.draft_end + 1)
        return [length for length in lengths if length not in self._saves]

    def _can_update_in_place(self) -> bool:
        """A snapshot never changes, and any other state gives its block to the step's first."""
        return self._current is not None and self._current.digest is None and not self._saves

    def _is_lasting(self, length: int) -> bool:
        """Whether a snapshot here stays useful however long the reply grows."""
        if self._is_near(length, self.sequence.prompt_length):
            return True  # Its other choices resume from there, even if it keeps no cache.
        is_regular = length % SNAPSHOT_INTERVAL == 0
        return self.sequence.keeps_cache and (is_regular or length == self.branch_point)

    def _is_near(self, length: int, end: int) -> bool:
        return end - RESUMABLE_BLOCKS * self.layout.block_size < length <= end

    def _refresh_prompt_snapshots(self) -> None:
        """Many templates drop a reply's thinking, and then the next turn resumes from these."""
        last = self.sequence.prompt_length // self.layout.block_size
        for blocks in range(max(0, last - RESUMABLE_BLOCKS) + 1, last + 1):
            if snapshot := self._find_ending_at(blocks):
                self._touch(snapshot)

    def _take_snapshot(self, blocks: int) -> Block | None:
        """Returns the snapshot if it is new. With no room it is skipped, which only costs time."""
        if existing := self._find_ending_at(blocks):
            self._touch(existing)
            return None
        length = blocks * self.layout.block_size
        if length not in self._saves:
            if self.pool.available < self.group.pages_per_block:
                return None
            self._saves[length] = self._new_block()
        self._publish_block(self._saves[length], blocks)
        return self._saves[length]
