"""JSON replies as values, such as instances of a pydantic class."""

import json
import re
from collections.abc import Callable
from typing import Any

from inferry.core.errors import InvalidRequestError
from inferry.core.generation import Choice
from inferry.core.requests import ChatPrompt, GenerateRequest

Parser = Callable[[Choice], Any]  # Gives a reply's value.

OPENING_FENCE = re.compile(r"\A\s*```\w*")


def parser_of(json_schema: Any, request: GenerateRequest) -> Parser | None:
    """What reads the replies to a request. `json_schema` is the caller's argument."""
    if json_schema is None:
        return None
    read = getattr(json_schema, "model_validate_json", json.loads)
    begun = _begun_text(request)

    def parse(choice: Choice) -> Any:
        if choice.tool_calls:
            return None
        # What the caller began is either the start of the JSON, or a preamble to it.
        for text in (begun + choice.text, choice.text):
            if _is_json(text):
                return read(text)
        if choice.finish_reason == "length":
            raise InvalidRequestError(
                "the token limit cut the reply short, so it is not whole JSON; raise max_tokens",
                param="max_tokens",
            )
        reason = choice.stop_reason or choice.finish_reason
        raise InvalidRequestError(f"the reply ended early ({reason!r}), so it is not whole JSON")

    return parse


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _begun_text(request: GenerateRequest) -> str:
    prompt = request.prompts[0]
    if not (isinstance(prompt, ChatPrompt) and prompt.continue_final_message and prompt.messages):
        return ""
    text = "".join(part for part in prompt.messages[-1].parts if isinstance(part, str))
    return OPENING_FENCE.sub("", text)
