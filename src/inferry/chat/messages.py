"""Messages as a chat template gets them: dicts in transformers' shape, with a list of parts."""

from typing import Any

Json = dict[str, Any]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def append_text(message: Json, text: str, separator: str = "") -> None:
    """Adds to the text that ends a message. The separator comes only after earlier text."""
    parts = message["content"]
    if parts and "text" in parts[-1]:
        before = parts.pop()["text"]
        if before:
            text = before + separator + text
    parts.append(text_part(text))


def append_parts(message: Json, parts: list[Json], separator: str = "") -> None:
    """Adds parts to a message, and joins text to the text before it."""
    for part in parts:
        if "text" in part:
            append_text(message, part["text"], separator)
        else:
            message["content"].append(part)


def joined_text(message: Json) -> str:
    return "\n".join(part.get("text", "") for part in message["content"])
