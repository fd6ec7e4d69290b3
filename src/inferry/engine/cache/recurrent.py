"""The cache of recurrent layers."""

from collections import deque
from dataclasses import dataclass, field

from inferry.core.cache_layout import RESUMABLE_BLOCKS, SNAPSHOT_INTERVAL, snapshots_within
from inferry.engine.cache.base import NO_PAGE, Extent, GroupTable, HasBlock
from inferry.engine.cache.pool import Block

# A draft leaves room for its sequence's snapshots. But those of a long text would fill any pool, so
# beyond this many, it may take a share of the available pages.
SPARED_SNAPSHOTS = 12
DRAFT_SHARE = 0.25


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
    _branched_at: int = 0  # The last length at which it was counted among a snapshot's branches.
    _shared: Block | None = None  # A snapshot that it holds for the sake of other sequences.

    def longest_prefix(self, have: int, most: int, has_block: HasBlock) -> int:
        for blocks in range(most, have, -1):
            if has_block(self, blocks):
                return blocks
        return have

    def needed_to_resume(self, blocks: int) -> range:
        return range(blocks, blocks + 1)

    def is_worth_saving(self, blocks: int) -> bool:
        length = blocks * self.layout.block_size
        return self._is_lasting(length) or length == self._branched_at

    def adopt(self, have: int, blocks: int) -> None:
        self._refresh_regular_snapshots(blocks * self.layout.block_size)  # They serve an edit.
        snapshot = self.find_ending_at(blocks)
        assert snapshot
        self._touch(snapshot)
        self.pool.hold(snapshot)
        self._release_states()
        self._length = blocks * self.layout.block_size
        self._current = snapshot
        self._branch_from(snapshot, self._length)

    def pages_needed(self, extent: Extent) -> int:
        blocks = len(self._unsaved_lengths(extent))
        if blocks and self._could_give_up_current():
            blocks -= 1
        if extent.draft_end > extent.end:
            blocks += self._spared_by_draft(extent.end)
        return blocks * self.group.pages_per_block

    def allocate(self, extent: Extent) -> None:
        """Takes what room the other groups have left, so it must be the last to allocate."""
        lengths = self._unsaved_lengths(extent)
        has_room = self.pool.available >= len(lengths) * self.group.pages_per_block
        for length in lengths:
            current = self._current
            if current and self._could_give_up_current() and not (current.digest and has_room):
                self._withdraw(current)
                self.pool.hold(current)
                self._saves[length] = current
            else:
                self._saves[length] = self.new_block()

    def publish(self, start: int, end: int) -> None:
        """Takes the snapshots that are due, with pages of their own where there is room."""
        for blocks in range(start // self.layout.block_size + 1, end // self.layout.block_size + 1):
            length = blocks * self.layout.block_size
            if length % SNAPSHOT_INTERVAL == 0 and self.sequence.keeps_cache:
                self._refresh_regular_snapshots(length)
            if length > self.sequence.prompt_length:
                self._refresh_prompt_snapshots()
            if self._is_lasting(length):
                snapshot = self._take_snapshot(blocks)
                if snapshot and length == self.branch_point:
                    snapshot.branches += 1  # The cached sequence, from which this one parts.
                    self._branch_from(snapshot, length)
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
        self._refresh_regular_snapshots(length, 2 * SNAPSHOT_INTERVAL)
        size = self.layout.block_size
        for blocks in range(1, length // size + 1):
            is_last = self._is_near(blocks * size, length)
            ends_prompt = self._is_near(blocks * size, self.sequence.prompt_length)
            if (is_last or ends_prompt) and (snapshot := self.find_ending_at(blocks)):
                self._touch(snapshot)
        self._release_shared()

    def page_table(self) -> list[int]:
        absent = [NO_PAGE] * self.group.pages_per_block
        pages = list(self._current.pages) if self._current else absent
        for length in self.state_ends():
            pages += self._saves[length].pages
        return pages

    def page_table_at(self, position: int) -> list[int]:
        """The states before and after one drafted token."""
        return self._saves[position].pages + self._saves[position + 1].pages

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

    def _branch_from(self, snapshot: Block, length: int) -> None:
        """Holds a snapshot from which several sequences go on, such as a system prompt's.

        In a full pool it would be evicted at once, and each new sequence would compute it again.
        """
        if length != self._branched_at:
            self._branched_at = length
            snapshot.branches += 1
        if snapshot.branches > 1:
            self.pool.hold(snapshot)
            self._release_shared()
            self._shared = snapshot

    def _release_shared(self) -> None:
        if self._shared:
            self.pool.release(self._shared)
        self._shared = None

    def _unsaved_lengths(self, extent: Extent) -> list[int]:
        """The lengths from which the sequence may go on after the step, and which lack a block."""
        lengths = range(max(extent.end, self._length + 1), extent.draft_end + 1)
        return [length for length in lengths if length not in self._saves]

    def _could_give_up_current(self) -> bool:
        """Whether the step's first state could overwrite the current one, which no other reads.

        If that is a snapshot, it is given up only for want of room. Losing it costs far less than
        preempting a sequence, whose own snapshots would be the next to be evicted.
        """
        return self._current is not None and self._current.holders == 1 and not self._saves

    def _withdraw(self, state: Block) -> None:
        """A state must be no snapshot before it changes."""
        self.index.withdraw(state)
        if state in self._reply_snapshots:
            self._reply_snapshots.remove(state)

    def _spared_by_draft(self, length: int) -> int:
        available = self.pool.available // self.group.pages_per_block
        most = max(SPARED_SNAPSHOTS, available - int(available * DRAFT_SHARE))
        return min(snapshots_within(length), most)

    def _is_lasting(self, length: int) -> bool:
        """Whether a snapshot here stays useful however long the reply grows."""
        if self._is_near(length, self.sequence.prompt_length):
            return True  # Its other choices resume from there, even if it keeps no cache.
        is_regular = length % SNAPSHOT_INTERVAL == 0
        return self.sequence.keeps_cache and (is_regular or length == self.branch_point)

    def _is_near(self, length: int, end: int) -> bool:
        return end - RESUMABLE_BLOCKS * self.layout.block_size < length <= end

    def _refresh_regular_snapshots(self, end: int, interval: int = SNAPSHOT_INTERVAL) -> None:
        """Orders them so that eviction takes every second one, then every second of the rest.

        Taking the oldest would leave a long text with none in its beginning, which others share.
        """
        lengths = sorted(range(interval, end + 1, interval), key=_largest_power_of_two_in)
        if 0 < self.branch_point <= end:
            lengths.append(self.branch_point)
        for length in lengths:
            if snapshot := self.find_ending_at(length // self.layout.block_size):
                self._touch(snapshot)

    def _refresh_prompt_snapshots(self) -> None:
        """Many templates drop a reply's thinking, and then the next turn resumes from these."""
        last = self.sequence.prompt_length // self.layout.block_size
        for blocks in range(max(0, last - RESUMABLE_BLOCKS) + 1, last + 1):
            if snapshot := self.find_ending_at(blocks):
                self._touch(snapshot)

    def _take_snapshot(self, blocks: int) -> Block | None:
        """Returns the snapshot if it is new. With no room it is skipped, which only costs time."""
        if existing := self.find_ending_at(blocks):
            self._touch(existing)
            return None
        length = blocks * self.layout.block_size
        if length not in self._saves:
            if self.pool.available < self.group.pages_per_block:
                return None
            self._saves[length] = self.new_block()
        self.publish_block(self._saves[length], blocks)
        return self._saves[length]


def _largest_power_of_two_in(number: int) -> int:
    return number & -number
