"""The framing of server-sent events."""

from collections.abc import Iterable

from inferry.protocols.fields import Json
from inferry.system.jsonl import encode_line

EVENT_STREAM = "text/event-stream"


def data_event(value: Json) -> bytes:
    return b"data: " + encode_line(value) + b"\n\n"


def named_events(events: Iterable[Json]) -> bytes:
    """Each event, under the name that is its `type`."""
    return b"".join(f"event: {event['type']}\n".encode() + data_event(event) for event in events)
