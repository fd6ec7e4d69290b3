"""The contract between the cache manager and each kind of group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from inferry.core.cache_layout import CacheGroup, CacheLayout
from inferry.engine.cache.hashes import BlockHashes
from inferry.engine.cache.pool import Block, BlockIndex, PagePool
from inferry.engine.sequence import Sequence

NO_PAGE = -1  # In a page table, where a block is absent.


class Extent(NamedTuple):
    """How far a step takes a sequence, in tokens from its beginning."""

    end: int
    draft_end: int  # The tokens from `end` to here may be taken back.


@dataclass(eq=False)
class GroupTable(ABC):
    """The blocks that one sequence holds in one group.

    A step goes through `adopt` (if a prefix was found), `allocate` and `publish`. It then runs, and
    ends with `commit`. Whatever a step reads or writes stays held until that commit.
    """

    layout: CacheLayout
    group: CacheGroup
    pool: PagePool
    index: BlockIndex  # The group's, which all its sequences share.
    sequence: Sequence
    hashes: BlockHashes

    @abstractmethod
    def longest_prefix(self, have: int, most: int, has_block: "HasBlock") -> int:
        """The most blocks, from `have` to `most`, after which this group could resume."""

    @abstractmethod
    def needed_to_resume(self, blocks: int) -> range:
        """The group's blocks from which it would resume after so many, each by where it ends."""

    @abstractmethod
    def is_worth_saving(self, blocks: int) -> bool:
        """Whether the block that ends there stays useful however long the reply grows."""

    @abstractmethod
    def adopt(self, have: int, blocks: int) -> None:
        """Moves on from `have` blocks to a length that `longest_prefix` allows."""

    @abstractmethod
    def pages_needed(self, extent: Extent) -> int:
        """The pages that must be available for `allocate`."""

    @abstractmethod
    def allocate(self, extent: Extent) -> None:
        """Takes the blocks that a step needs. It may be called again with a longer draft."""

    @abstractmethod
    def publish(self, start: int, end: int) -> None:
        """Lets other sequences find what these tokens leave in the cache."""

    @abstractmethod
    def commit(self, length: int) -> None:
        """Keeps what the sequence needs to go on from this length, and lets go of the rest."""

    @abstractmethod
    def release(self) -> None:
        """Lets go of every block."""

    @abstractmethod
    def page_table(self) -> list[int]:
        """The pages for the backend, in the order that `Chunk.page_tables` describes."""

    def find_ending_at(self, blocks: int) -> Block | None:
        """The published block that ends after so many blocks of the sequence."""
        return self.index.find(self.hashes.of_prefix(blocks))

    def new_block(self) -> Block:
        return self.pool.allocate(self.group.pages_per_block, self.index)

    def publish_block(self, block: Block, blocks: int) -> None:
        self._touch(self.index.publish(block, self.hashes.of_prefix(blocks)))

    def _touch(self, block: Block) -> None:
        self.pool.touch(block, retain=self.sequence.keeps_cache)


# Whether a group's block that ends after so many blocks of its sequence can be had.
HasBlock = Callable[[GroupTable, int], bool]


def is_in_memory(table: GroupTable, blocks: int) -> bool:
    return table.find_ending_at(blocks) is not None


def longest_common_prefix(
    tables: Collection[GroupTable], have: int, most: int, has_block: HasBlock = is_in_memory
) -> int:
    """The most blocks, from `have` to `most`, after which every one of the groups could resume.

    A group that serves a prefix may not serve a shorter one, so they are asked until they agree.
    """
    while True:
        agreed = most
        for table in tables:
            agreed = table.longest_prefix(have, agreed, has_block)
        if agreed == most:
            return agreed
        most = agreed
