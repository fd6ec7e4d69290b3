"""The `encrypted_content` of a reasoning item.

Some clients send back only that field. Ours is encoded and not encrypted: the same item has the
thinking in the clear, so there is nothing to hide, and with no key any server can read it.
"""

import base64

PREFIX = "inferry-1:"


def encode_reasoning(text: str) -> str:
    return PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str) -> str | None:
    """None for what another provider wrote, as in a conversation that began there."""
    if not encoded.startswith(PREFIX):
        return None
    try:
        return base64.b64decode(encoded.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        return None
