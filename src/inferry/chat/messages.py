"""Messages on their way to a chat template: dicts in transformers' shape, with a list of parts.

Past thinking is under `reasoning`, until it is given the key that the template reads.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

Json = dict[str, Any]
Content = list[Json]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def joined_text(message: Json) -> str:
    return "\n".join(part["text"] for part in message["content"] if "text" in part)


def images_of(message: Json) -> Content:
    return [part for part in message["content"] if "text" not in part]


def concatenate(contents: Iterable[Content | str], separator: str = "") -> Content:
    """One content from several, with the separator between those that are not empty.

    Texts that meet become one part. Within one content, a line break stands between them.
    """
    parts: Content = []
    for content in contents:
        listed = [text_part(content)] if isinstance(content, str) else content
        listed = [part for part in listed if part.get("text") != ""]
        for index, part in enumerate(listed):
            if parts and "text" in part and "text" in parts[-1]:
                parts.append(text_part("\n" if index else separator))
            parts.append(part)
    merged = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        listed = list(run)
        merged += [text_part("".join(part["text"] for part in listed))] if is_text else listed
    return merged or [text_part("")]


def move_text_to_reasoning(message: Json) -> None:
    texts = [message.pop("reasoning", ""), joined_text(message)]
    message["content"] = [text_part(""), *images_of(message)]
    if any(texts):
        message["reasoning"] = "\n\n".join(filter(None, texts))
