"""What a model's layers keep for each sequence, and how much memory that takes.

A cache is one pool of equal pages. Layers that keep the same kind of thing form a group, and a
group takes pages a block at a time. A block holds the keys and values of `block_size` tokens in
all of the group's layers or, for recurrent layers, their state after some token.
"""

from typing import Literal

import msgspec

MOST_STEP_TOKENS = 512  # The longest chunk of a prompt that one step computes.
# A recurrent group keeps a snapshot at each multiple of this, which bounds the cost of an edit.
SNAPSHOT_INTERVAL = 512
# A next turn may differ from the last few tokens of a prompt or a reply, because chat templates
# rewrite them. So this many block boundaries before an end stay ready to resume from.
RESUMABLE_BLOCKS = 2

# A draft model starts from at least this many of a text's last tokens, and at most twice as many.
# A prediction head starts from at most this many.
DRAFT_OPENING = 256
DRAFT_CONTEXT = 2048  # Once it has followed a text this far, it starts again from the end.
MOST_DRAFT_MODEL_TOKENS = 8  # In one draft.
MOST_DRAFTING_SEQUENCES = 8  # A larger batch has no idle arithmetic left for drafts.


def snapshots_within(tokens: int) -> int:
    """How many a text leaves: the regular ones, and the last of its prompt and of its reply."""
    return tokens // SNAPSHOT_INTERVAL + 2 * RESUMABLE_BLOCKS


class CacheGroup(msgspec.Struct, frozen=True):
    """Layers that keep the same kind of thing.

    A layer that reads another's keys and values keeps nothing, and so is in no group.
    """

    kind: Literal["full", "window", "recurrent"]
    pages_per_block: int = 1
    window: int | None = None  # How many positions a token sees, its own included.


class CacheLayout(msgspec.Struct, frozen=True):
    """A backend's description of its cache."""

    block_size: int  # In tokens.
    page_bytes: int
    groups: list[CacheGroup]
    # If false, the backend keeps each sequence's cache by itself, and pages only count its memory.
    # Then no prefix is shared, and no token can be taken back.
    paged: bool = True

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def pages_to_run(self, tokens: int) -> int:
        """The pages that a lone sequence of this length needs."""
        total = 0
        for group in self.groups:
            if group.kind == "recurrent":
                # The states before and after a step, and the last snapshots of prompt and reply.
                blocks = 2 + 2 * RESUMABLE_BLOCKS
            elif group.window:
                # One more, because a window may begin inside a block.
                held = self.blocks_for(group.window + MOST_STEP_TOKENS) + RESUMABLE_BLOCKS + 1
                blocks = min(held, self.blocks_for(tokens))
            else:
                blocks = self.blocks_for(tokens)
            total += blocks * group.pages_per_block
        return total

    def pages_to_keep(self, tokens: int) -> int:
        """The pages that keep a text of this length ready for an edit at any place."""
        total = 0
        for group in self.groups:
            if group.kind == "recurrent":
                blocks = 2 + snapshots_within(tokens)
            else:
                blocks = self.blocks_for(tokens)
            total += blocks * group.pages_per_block
        return total
