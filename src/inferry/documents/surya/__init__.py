"""The replies of Surya 2 and Surya 2.5, as blocks."""

from inferry.documents.surya.page import read_blocks, recognizes

__all__ = ["read_blocks", "recognizes"]
