"""Reads embeddings for a reply. The Python API uses it too, so it imports nothing slow."""

import struct


def vectors_in(data: bytes, dimensions: int) -> list[tuple[float, ...]]:
    """The vectors in one of an embedding's outputs."""
    return list(struct.iter_unpack(f"<{dimensions}f", data))
