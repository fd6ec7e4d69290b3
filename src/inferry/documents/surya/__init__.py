"""The replies of Surya 2 and Surya 2.5, as blocks."""

from inferry.documents.surya.reply import parse, read_blocks, recognizes

__all__ = ["parse", "read_blocks", "recognizes"]
