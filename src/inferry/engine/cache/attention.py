"""The cache of attention layers, with or without a window."""

from dataclasses import dataclass, field

from inferry.core.cache_layout import RESUMABLE_BLOCKS
from inferry.engine.cache.base import NO_PAGE, Extent, GroupTable, HasBlock
from inferry.engine.cache.pool import Block


@dataclass(eq=False)
class AttentionTable(GroupTable):
    """A sequence's keys and values, with a block for each `block_size` positions.

    A group with a window lets go of the blocks behind it. They stay findable until they are
    evicted, so a prefix can be resumed wherever the last window before it is still cached.
    """

    _blocks: list[Block | None] = field(default_factory=list)  # None is behind the window.
    _pages: list[int] = field(default_factory=list)  # The same, as a page table.
    _first_held: int = 0
    _published: int = 0  # The number of full blocks that the sequence has published.
    _unwritten: list[Block] = field(default_factory=list)  # Those offered in this step.

    def longest_prefix(self, have: int, most: int, has_block: HasBlock) -> int:
        longest = have
        gap_end = 0  # Just past the latest block that is not cached.
        for blocks in range(have + 1, most + 1):
            if not has_block(self, blocks):
                gap_end = blocks
                if self._first_seen(most * self.layout.block_size) < gap_end:
                    break  # Even the last position would see the gap.
            elif self._first_seen(blocks * self.layout.block_size) >= gap_end:
                longest = blocks
        return longest

    def needed_to_resume(self, blocks: int) -> range:
        return range(self._first_seen(blocks * self.layout.block_size) + 1, blocks + 1)

    def is_worth_saving(self, blocks: int) -> bool:
        return True  # Also behind a window, where it serves a prompt that parts earlier.

    def adopt(self, have: int, blocks: int) -> None:
        first_seen = self._first_seen(blocks * self.layout.block_size)
        for place in range(have, blocks):
            block = self.find_ending_at(place + 1)
            if block:
                self._touch(block)  # Also behind the window, where it would serve an edit.
            if block and place >= first_seen:
                self.pool.hold(block)
                self._put(place, block)
            else:
                self._put(place, None)
        self._release_before(first_seen)

    def pages_needed(self, extent: Extent) -> int:
        missing = self._blocks_wanted(extent) - len(self._blocks)
        return max(0, missing) * self.group.pages_per_block

    def allocate(self, extent: Extent) -> None:
        for place in range(len(self._blocks), self._blocks_wanted(extent)):
            self._put(place, self.new_block())

    def publish(self, start: int, end: int) -> None:
        """Its full blocks; and its prompt's last, for the other choices and for like prompts."""
        sequence = self.sequence
        size = self.layout.block_size
        for place in range(start // size, self.layout.blocks_for(end)):
            first = place * size
            last = min(end, first + size)
            is_full = last - first == size
            block = self._blocks[place]
            assert block
            if is_full:
                self.publish_block(block, place + 1)
                self._published = place + 1
            worth_offering = is_full or start < sequence.prompt_length
            if worth_offering and not sequence.tiles_within(first, first + size):
                self.index.offer(block, self.hashes.of_prefix(place), sequence.tokens[first:last])
                self._unwritten.append(block)

    def commit(self, length: int) -> None:
        for block in self._unwritten:
            block.written = True
        self._unwritten.clear()
        self._release_before(self._first_seen(length - RESUMABLE_BLOCKS * self.layout.block_size))

    def release(self) -> None:
        # Backwards, so that a prefix is evicted after what follows it.
        for place, block in reversed(list(enumerate(self._blocks))):
            if block is None:
                continue
            if place < self._published and block.digest is None:
                # An equal block was published first, and may have been evicted since.
                self.publish_block(block, place + 1)
            self.pool.release(block)
        self._published = 0
        self._blocks = []
        self._pages = []
        self._first_held = 0

    def page_table(self) -> list[int]:
        return self._pages

    def closest_block(self, place: int, tokens: list[int]) -> tuple[Block | None, int]:
        """The block that begins with most of the tokens at this place, and their number."""
        return self.index.closest(self.hashes.of_prefix(place), tokens)

    def pages_missing_at(self, place: int) -> int:
        """The pages that `own_block` would take."""
        return self.group.pages_per_block if place == len(self._blocks) else 0

    def own_block(self, place: int) -> Block:
        """The block that the sequence writes next. If it has none yet, there must be room."""
        if place == len(self._blocks):
            self._put(place, self.new_block())
        block = self._blocks[place]
        assert block
        return block

    def _first_seen(self, position: int) -> int:
        """The first block that a token at this position attends to."""
        if self.group.window is None:
            return 0
        return max(0, position + 1 - self.group.window) // self.layout.block_size

    def _blocks_wanted(self, extent: Extent) -> int:
        if self.group.window is None:
            # A whole prompt's at once, so that one which cannot finish is not begun.
            return self.layout.blocks_for(max(extent.draft_end, self.sequence.end))
        return self.layout.blocks_for(extent.draft_end)

    def _release_before(self, end: int) -> None:
        for place in range(self._first_held, end):
            block = self._blocks[place]
            self._put(place, None)
            if block and not block.retained:  # Or a long text would push out what others keep.
                self.pool.evict(block)
        self._first_held = max(self._first_held, end)

    def _put(self, place: int, block: Block | None) -> None:
        """Appends a block that the sequence holds, or lets it replace the one at its place."""
        if place == len(self._blocks):
            self._blocks.append(None)
        if replaced := self._blocks[place]:
            self.pool.release(replaced)
        self._blocks[place] = block
        count = self.group.pages_per_block
        pages = block.pages if block else [NO_PAGE] * count
        self._pages[place * count : (place + 1) * count] = pages
