"""The hashes by which a prefix is known."""

import hashlib
from array import array

from inferry.engine.sequence import Sequence


class BlockHashes:
    """The hashes of one sequence's blocks, computed as they are needed.

    A block's hash covers its parent's, and so every token and pixel up to its own end.
    """

    def __init__(self, sequence: Sequence, block_size: int) -> None:
        self._sequence = sequence
        self._block_size = block_size
        self.known: list[bytes] = []

    def of_prefix(self, blocks: int) -> bytes:
        """The hash of the sequence's first `blocks` blocks, which must be full."""
        while len(self.known) < blocks:
            start = len(self.known) * self._block_size
            end = start + self._block_size
            digest = hashlib.blake2b(self.known[-1] if self.known else b"", digest_size=16)
            digest.update(array("i", self._sequence.tokens[start:end]))
            for placed in self._sequence.tiles_within(start, end):
                digest.update(placed.tile.digest)
            self.known.append(digest.digest())
        return self.known[blocks - 1] if blocks else b""
