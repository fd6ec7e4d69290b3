"""Chooses each step's tokens. It touches no tensor, and knows nothing of sampling."""

import bisect
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from inferry.backends.base import Abilities, Chunk, State
from inferry.engine.blocks import BlockCache, chain
from inferry.engine.speculation.base import Draft
from inferry.engine.tiles import Placed

WORTH_COPYING = 4  # Tokens. Copying a block costs less than computing one, but may mean a wait.
BACKGROUND_TOKENS = 4  # In a step that serves others too. A decode carries so many almost free.


@dataclass(eq=False)
class Sequence:
    """Runs up to its last wanted position. While it wants none, it keeps its blocks and waits."""

    tokens: list[int]
    logit_positions: list[int]  # The positions whose logits are still to come, in ascending order.
    tiles: list[Placed] = field(default_factory=list)  # It stops at one that is not encoded.
    state: State = field(default_factory=State)
    prompt_length: int = 0
    background: bool = False
    draft: Draft = field(default_factory=Draft)  # What may follow its last wanted position.
    cached: int = 0  # Tokens whose keys and values are in the blocks.
    reused: int | None = None  # Those found there before its first chunk.
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    waited: bool = False  # Whether it has let a step pass, to copy a block.
    published: int = 0  # Tokens that other sequences can find.
    verifying: int = 0  # Tokens of its draft that lie in the blocks, after the cached ones.

    def append(self, token: int, *, drafted: bool = False) -> None:
        """A token that was rightly drafted has been computed already."""
        self.tokens.append(token)
        if drafted and self.verifying:
            self.cached, self.verifying = self.cached + 1, self.verifying - 1

    @property
    def end(self) -> int:
        return self.logit_positions[-1] + 1 if self.logit_positions else self.cached

    def tiles_within(self, start: int, end: int) -> list[Placed]:
        return [placed for placed in self.tiles if placed.start < end and placed.end > start]

    def unencoded(self) -> list[Placed]:
        """The tiles that it still needs from the tower."""
        ahead = self.tiles_within(self.cached, self.end)
        return [placed for placed in ahead if placed.tile.embedding is None]


def _rank(sequence: Sequence) -> bool:
    return sequence.background


class Batch(NamedTuple):
    chunks: dict[Sequence, Chunk]
    started: list[Sequence]  # Those that run for the first time.
    preemptions: int
    copies: list[tuple[int, int]]  # From one block to another, before the chunks run.


@dataclass
class StepBudget:
    """What a step may still take. Decodes are free: the engine bounds their number."""

    tokens: int
    outputs: int


class Scheduler:
    """First come, first served. When blocks run out, the last sequence gives up its own.

    Background sequences stand behind all others, both running and waiting.
    """

    def __init__(self, cache: BlockCache, abilities: Abilities) -> None:
        self.cache, self._abilities = cache, abilities
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._filling: dict[int, int] = {}  # The blocks that this step writes, and from where.
        self._copies: list[tuple[int, int]] = []
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        bisect.insort_right(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """`keep` leaves its blocks in the cache."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence, keep)

    def schedule(self, room: StepBudget) -> Batch:
        """Counts the chunks as computed, so the caller must run them before it asks again."""
        self._preemptions, self._filling, self._copies = 0, {}, []
        chunks = self._fill(room, background=False)
        beside = bool(chunks)
        if beside and not (self.waiting and not self.waiting[0].background):
            self._add_drafts(chunks, room)
        if beside:
            room.tokens = min(room.tokens, BACKGROUND_TOKENS)
        chunks |= self._fill(room, background=True, sparing=beside)
        if not (beside or self.waiting):
            self._add_drafts(chunks, room)
        started = []
        for sequence, chunk in chunks.items():
            if sequence.reused is None:
                sequence.reused = chunk.start
                started.append(sequence)
        return Batch(chunks, started, self._preemptions, self._copies)

    def _fill(
        self, room: StepBudget, *, background: bool, sparing: bool = False
    ) -> dict[Sequence, Chunk]:
        """Schedules the sequences of one kind. With `sparing`, even a decode needs room."""
        chunks: dict[Sequence, Chunk] = {}
        for sequence in self.running:  # Preemption shortens the list, from its end.
            if sequence.background != background or (sparing and room.tokens <= 0):
                continue
            while (missing := self._missing(sequence)) > self.cache.available:
                if self._preempt() is sequence:
                    break
            else:
                sequence.blocks += (self.cache.take() for _ in range(missing))
                if chunk := self._advance(sequence, room):
                    chunks[sequence] = chunk
                    room.tokens -= sparing and len(chunk.tokens) == 1
        while self.waiting and room.tokens > 0 and self.waiting[0].background == background:
            sequence = self.waiting[0]
            if self._admit(sequence):
                bisect.insort_right(self.running, self.waiting.popleft(), key=_rank)
                if chunk := self._advance(sequence, room):
                    chunks[sequence] = chunk
                    room.tokens -= sparing and len(chunk.tokens) == 1
            elif (
                sequence.logit_positions
                and self.running
                and self.running[-1].background > background
            ):
                self._preempt()
            else:
                break
        return chunks

    def _add_drafts(self, chunks: dict[Sequence, Chunk], room: StepBudget) -> None:
        """They take only what is left over, and none is published before it is accepted."""
        for sequence, chunk in chunks.items():
            if not sequence.draft.tokens or sequence.logit_positions:
                continue
            end, size = sequence.cached, self.cache.block_size
            fitting = (len(sequence.blocks) + self.cache.available) * size - end
            draft = sequence.draft.worthwhile(len(chunks))[
                : min(fitting, room.tokens, room.outputs)
            ]
            missing = self.cache.needed(end + len(draft)) - len(sequence.blocks)
            sequence.blocks += (self.cache.take() for _ in range(missing))
            sequence.verifying = len(draft)
            room.tokens, room.outputs = room.tokens - len(draft), room.outputs - len(draft)
            outputs = [*chunk.outputs, *range(end, end + len(draft))]
            chunks[sequence] = chunk._replace(tokens=chunk.tokens + draft, outputs=outputs)

    def undo(self, chunks: dict[Sequence, Chunk]) -> None:
        """For a step that failed. Its blocks were published unfilled, so all start again."""
        for sequence, chunk in chunks.items():
            sequence.logit_positions[:0] = (
                each for each in chunk.outputs if each < len(sequence.tokens)
            )
        while self.running:
            self._preempt()
        self.cache.forget()

    def _missing(self, sequence: Sequence) -> int:
        return max(0, self.cache.needed(sequence.end) - len(sequence.blocks))

    def _admit(self, sequence: Sequence) -> bool:
        """Takes all the blocks that its tokens need, or none."""
        if not sequence.logit_positions:
            return False
        shared = self._reusable(sequence)
        fresh = self.cache.needed(sequence.end) - len(shared)
        if fresh + sum(not self.cache.is_held(block) for block in shared) > self.cache.available:
            return False
        self.cache.share(shared)
        sequence.blocks = shared + [self.cache.take() for _ in range(fresh)]
        sequence.cached = sequence.published = len(shared) * self.cache.block_size
        return True

    def _reusable(self, sequence: Sequence) -> list[int]:
        """The known blocks from the one that it has reached. A wanted position must be computed."""
        size = self.cache.block_size
        end = sequence.logit_positions[0] // size if self._abilities.pages else 0
        return self.cache.find(self._hashes(sequence, end)[sequence.cached // size : end])

    def _catch_up(self, sequence: Sequence) -> None:
        """Takes blocks that another has filled meanwhile, as when both waited for a tile."""
        if shared := self._reusable(sequence):
            first = sequence.cached // self.cache.block_size
            span = slice(first, first + len(shared))
            self.cache.share(shared)
            self.cache.release(sequence.blocks[span])
            sequence.blocks[span] = shared
            sequence.cached = sequence.published = span.stop * self.cache.block_size

    def _borrow(self, sequence: Sequence) -> bool:
        """Copies a block that begins as its next one does. False means: wait until it is filled."""
        size, start = self.cache.block_size, sequence.cached
        index, end = start // size, min(start + size, sequence.logit_positions[0])
        if start % size or not self._abilities.pages or sequence.tiles_within(start, start + size):
            return True
        block, count = self.cache.closest(self._parent(sequence, index), sequence.tokens[start:end])
        if count < WORTH_COPYING:
            return True
        if count > self._filling.get(block, size):
            waited, sequence.waited = sequence.waited, True  # Only once: its owner may leave.
            return waited
        self._copies.append((block, sequence.blocks[index]))
        sequence.cached += count
        return True

    def _advance(self, sequence: Sequence, room: StepBudget) -> Chunk | None:
        if sequence.end - sequence.cached > 1:
            self._catch_up(sequence)
            ready = room.tokens > 0 and self._borrow(sequence)
            if not ready:
                return None
        start, wanted = sequence.cached, sequence.logit_positions
        end = min([sequence.end, *(max(start, placed.start) for placed in sequence.unencoded())])
        if end - start > 1:
            end = min(end, start + room.tokens, *wanted[room.outputs : room.outputs + 1])
            if start == 0 < end and (sequence.state.media or not self._abilities.splits_prompts):
                end = sequence.prompt_length
            room.tokens = max(0, room.tokens - (end - start))
            room.outputs = max(0, room.outputs - bisect.bisect_left(wanted, end))
        if end == start:
            return None
        outputs = wanted[: bisect.bisect_left(wanted, end)]
        del wanted[: len(outputs)]
        sequence.cached, sequence.verifying = end, 0
        size = self.cache.block_size
        for index in range(start // size, self.cache.needed(end)):
            self._filling[sequence.blocks[index]] = max(0, start - index * size)
        self._publish(sequence)  # Now, so that it serves sequences in this same step.
        embeddings = [
            (max(0, first - start), tile.embedding[max(0, start - first) : end - first])
            for first, _, tile in sequence.tiles_within(start, end)
            if tile.embedding is not None
        ]
        return Chunk(
            sequence.tokens[start:end], start, sequence.blocks, outputs, embeddings, sequence.state
        )

    def _publish(self, sequence: Sequence) -> None:
        """Its full blocks; and its prompt's last, for the other choices and like prompts."""
        size, end = self.cache.block_size, sequence.cached
        if sequence.published >= sequence.prompt_length:
            end -= end % size
        if end <= sequence.published or not self._abilities.pages:
            return
        for start in range(sequence.published // size * size, end, size):
            index, tokens = start // size, sequence.tokens[start : min(end, start + size)]
            if len(tokens) == size:
                self.cache.publish(sequence.blocks[index], self._hashes(sequence, index + 1)[index])
            if not sequence.tiles_within(start, start + size):
                self.cache.offer(sequence.blocks[index], self._parent(sequence, index), tokens)
        sequence.published = end

    def _parent(self, sequence: Sequence, index: int) -> bytes:
        return self._hashes(sequence, index)[index - 1] if index else b""

    def _hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """The hashes of at least its first `count` blocks."""
        hashes, size = sequence.hashes, self.cache.block_size
        for index in range(len(hashes), count):
            start, end = index * size, (index + 1) * size
            pixels = b"".join(placed.tile.digest for placed in sequence.tiles_within(start, end))
            hashes.append(chain(hashes[-1] if hashes else b"", sequence.tokens[start:end], pixels))
        return hashes

    def _preempt(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        bisect.insort_left(self.waiting, sequence, key=_rank)
        self._preemptions += 1
        return sequence

    def _release(self, sequence: Sequence, keep: bool = True) -> None:
        self.cache.release(sequence.blocks, keep)
        sequence.blocks, sequence.state.value = [], None
        sequence.cached = sequence.published = sequence.verifying = 0
