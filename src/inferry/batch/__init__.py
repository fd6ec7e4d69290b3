"""Many image requests, against a local model or any OpenAI-compatible server."""

from inferry.batch.client import Client
from inferry.batch.profile import Profile, Settings
from inferry.batch.records import Item, ItemError, Result, TokenScore
from inferry.system.spans import Span, Trace, span

__all__ = [
    "Client",
    "Item",
    "ItemError",
    "Profile",
    "Result",
    "Settings",
    "Span",
    "TokenScore",
    "Trace",
    "span",
]
