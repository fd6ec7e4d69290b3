"""What a chat template wants of its messages, found by rendering small conversations."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any

from inferry.chat.messages import Content, Json, images_of, joined_text, text_part
from inferry.chat.template import ChatTemplate, TemplateRefusalError
from inferry.checkpoints.tokenizer import QUOTE_MARK

# The text of an assistant's turn that only keeps the roles alternating. The prompt leaves it out.
FILLER = "\ufdd2\ufded"
# Probes put these words into a conversation, and look for them in the prompt.
FIRST, SECOND, THOUGHT, UNSEEN = "Aardvark", "Bandicoot", "Capybara", "Dugong"
PROBE_CALLS: list[tuple[str, Json]] = [
    ("probe_one", {"word": "Echidna", "number": 7}),
    ("probe_two", {"word": "Ferret"}),
]
_PROPERTIES = {
    "word": {"type": "string", "description": "A word."},
    "number": {"type": "integer", "description": "A number."},
}
PROBE_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
_PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Gibbon.", "parameters": PROBE_PARAMETERS},
    }
    for name, _ in PROBE_CALLS
]
_AS_A_PART = "content"
_BEFORE = {"system": (), "user": (), "assistant": ("user",), "tool": ("user", "call")}


class TemplateTraits:
    """Renders messages in the shapes that one template wants. Each probe runs when first needed."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._answers: dict[tuple[str, ...], bool] = {}

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        shaped = [self._shaped(message) for message in messages]
        text = self._render(shaped, tools, variables)
        if FILLER in text:
            text = text.replace(self._filler_turn, "").replace(FILLER, QUOTE_MARK)
        return text

    def shows(self, *roles: str) -> bool:
        """Whether it renders the text of messages with these roles, and in their order.

        The role `call` is an assistant's with a call, and `silent` one with no text.
        """

        def probe() -> bool:
            words = [f"{FIRST}{index}" for index in range(len(roles))]
            messages = [self._shaped(_message(*each)) for each in zip(roles, words, strict=True)]
            text = self._probe(messages)
            shown = zip(roles, words, strict=True)
            places = [text.find(word) for role, word in shown if role not in ("call", "silent")]
            return min(places) >= 0 and places == sorted(places)

        return self._remembered(("roles", *roles), probe)

    def shows_images(self, role: str) -> bool:
        def probe() -> bool:
            without = self._with_content(role, [text_part(FIRST)])
            text = self._with_content(role, [text_part(FIRST), {"type": "image", UNSEEN: 0}])
            return FIRST in text and text != without and UNSEEN not in text

        return self._remembered(("images", role), probe)

    def accepts_tools(self, tools: list[Json] | None) -> bool:
        return bool(self._try([self._plain("user", FIRST)], tools, {}))

    @cached_property
    def tool_prompt(self) -> str:
        """A prompt in which it lists tools; empty if it lists none."""
        text = self._try([self._plain("user", FIRST)], _PROBE_TOOLS, {})
        return text if "Gibbon" in text else ""

    @property
    def writes_calls(self) -> bool:
        return self._arguments_as_text is not None

    @cached_property
    def writes_several_calls(self) -> bool:
        text = self._with_calls(2, as_text=bool(self._arguments_as_text))
        return all(arguments["word"] in text for _, arguments in PROBE_CALLS)

    def sample_calls(self) -> tuple[str, int]:
        """A conversation that ends in the first of PROBE_CALLS, and how many of them it has."""
        if not self.writes_calls:  # DeepSeek R1's writes them only for a message with no content.
            text = self._with_calls(2, as_text=True, content=None)
            return (text, 2) if "Ferret" in text else ("", 0)
        count = 2 if self.writes_several_calls else 1
        return self._with_calls(count, as_text=bool(self._arguments_as_text)), count

    def sample_text(self) -> str:
        """A conversation with the reply SECOND, up to the text of the user's next message."""
        texts = [("user", FIRST), ("assistant", SECOND), ("user", UNSEEN)]
        return self._probe([self._plain(*each) for each in texts]).partition(UNSEEN)[0]

    def sample_prompt(self, variables: Json | None = None) -> str:
        """The prompt to which those two replies answer."""
        return self._probe([self._plain("user", FIRST)], variables)

    def _shaped(self, message: Json) -> Json:
        shaped = message | {"content": self._shaped_content(message)}
        if "tool_calls" in message:
            shaped["tool_calls"] = [self._shaped_call(call) for call in message["tool_calls"]]
        if message["role"] == "assistant":
            shaped |= self._required_fields
        reasoning = shaped.pop("reasoning", None)
        if reasoning and self._reasoning_key == _AS_A_PART:
            shaped["content"] = [{"type": "thinking", "thinking": reasoning}, *message["content"]]
        elif reasoning:
            shaped[self._reasoning_key] = reasoning
        return shaped

    def _shaped_content(self, message: Json) -> Content | str:
        """The content in a shape of which the template shows all, and never as Python's list."""
        role = "system" if message["role"] == "developer" else message["role"]
        parts: Content = message["content"]
        if images_of(message) and self.shows_images(role):
            return parts
        if len(parts) > 1 and self._shows_parts(role, FIRST, SECOND):
            return parts
        if not self._shows_string(role) and self._shows_parts(role, FIRST):
            return [text_part(joined_text(message))]
        return joined_text(message)

    def _shaped_call(self, call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, dict):
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            if not self._shows_text_as_arguments:
                arguments = {"input": arguments}
        elif self._arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _shows_string(self, role: str) -> bool:
        return self._remembered(("string", role), lambda: FIRST in self._with_content(role, FIRST))

    def _shows_parts(self, role: str, *words: str) -> bool:
        def probe() -> bool:
            text = self._with_content(role, [text_part(word) | {UNSEEN: 0} for word in words])
            return all(word in text for word in words) and UNSEEN not in text

        return self._remembered(("parts", role, *words), probe)

    def _with_content(self, role: str, content: Content | str) -> str:
        """A conversation in which a message of this role has exactly this content."""
        messages = [self._plain(before, "Hello") for before in _BEFORE[role]]
        messages.append(self._plain(role, "") | {"content": content})
        if role == "system":
            messages.append(self._plain("user", "Hello"))
        return self._probe(messages)

    @cached_property
    def _takes_strings(self) -> bool:
        """Some templates loop over the parts, and drop a plain string without a word."""
        hello = [{"role": "user", "content": FIRST}]
        return any(FIRST in self._try(hello, tools, {}) for tools in (None, _PROBE_TOOLS))

    def _plain(self, role: str, text: str) -> Json:
        """A probe's message, in the shape that the template is likeliest to take."""
        message = _message(role, text)
        if self._takes_strings:
            message["content"] = joined_text(message)
        if role == "call":
            message["tool_calls"] = _calls(1, as_text=bool(self._arguments_as_text))
        return message | self._required_fields if message["role"] == "assistant" else message

    @cached_property
    def _required_fields(self) -> Json:
        """Of an assistant's message."""
        content = SECOND if self._takes_strings else [text_part(SECOND)]
        reply = {"role": "assistant", "content": content}
        for fields in ({}, {"reasoning_content": ""}):
            if self._probe([self._plain("user", FIRST), reply | fields]):
                return fields
        return {}

    @cached_property
    def _arguments_as_text(self) -> bool | None:
        """Whether a call's arguments must be JSON text. None if it writes no calls either way."""
        for as_text in (False, True):
            if "Echidna" in self._with_calls(1, as_text=as_text):
                return as_text
        return None

    @cached_property
    def _shows_text_as_arguments(self) -> bool:
        return "Echidna" in self._with_calls(1, as_text=True)

    def _with_calls(self, count: int, *, as_text: bool, **fields: Any) -> str:
        reply = self._plain("assistant", "") | {"tool_calls": _calls(count, as_text=as_text)}
        messages = [self._plain("user", FIRST), reply | fields]
        return self._probe(messages, {"add_generation_prompt": False})

    @cached_property
    def _reasoning_key(self) -> str:
        """Where it reads past thinking. Many show that only beside a call."""
        reply = self._plain("call" if self.writes_calls else "assistant", "")
        candidates: Json = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
        candidates[_AS_A_PART] = [{"type": "thinking", "thinking": THOUGHT, UNSEEN: 0}]
        for key, value in candidates.items():
            messages = [self._plain("user", FIRST), reply | {key: value}]
            text = self._probe(messages, {"enable_thinking": True, "add_generation_prompt": False})
            if THOUGHT in text and UNSEEN not in text:
                return key
        return "reasoning_content"

    @cached_property
    def _filler_turn(self) -> str:
        """All that a filler adds to a prompt."""
        messages = [self._plain("user", FIRST), self._plain("assistant", FILLER)]
        closed = {"add_generation_prompt": False}
        before, whole = self._probe(messages[:1], closed), self._probe(messages, closed)
        turn = whole.removeprefix(before)
        return turn if FILLER in turn and FIRST not in turn else FILLER + FILLER

    def _remembered(self, question: tuple[str, ...], probe: Callable[[], bool]) -> bool:
        if question not in self._answers:
            self._answers[question] = probe()
        return self._answers[question]

    def _probe(self, messages: list[Json], variables: Json | None = None) -> str:
        """Empty if the template refuses the messages."""
        return self._try(messages, _PROBE_TOOLS if self.tool_prompt else None, variables or {})

    def _try(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        try:
            return self._render(messages, tools, {"add_generation_prompt": True} | variables)
        except TemplateRefusalError:
            return ""

    def _render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        """It offers the tools in each of the places where templates look for them."""
        offered: Json = {"tools": tools}
        mentions = self.template.mentions
        if tools and mentions("xml_tools"):  # SmolLM3.
            offered["xml_tools"] = [tool["function"] for tool in tools]
        if mentions("+ functions"):  # FireFunction.
            functions = json.dumps([tool["function"] for tool in tools or []], ensure_ascii=False)
            offered |= {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")}
        if tools and mentions("message['tools']"):  # Phi-4 mini.
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            messages = [messages[0] | {"tools": listed}, *messages[1:]]
        return self.template.render(list(messages), offered | variables)


def _message(role: str, text: str) -> Json:
    if role in ("call", "silent"):
        calls = {"tool_calls": _calls(1, as_text=False)} if role == "call" else {}
        return {"role": "assistant", "content": [text_part("")], **calls}
    message = {"role": role, "content": [text_part(text)]}
    if role == "tool":
        message |= {"tool_call_id": "probe0000", "name": PROBE_CALLS[0][0]}
    return message


def _calls(count: int, *, as_text: bool) -> list[Json]:
    return [
        {
            "id": f"probe000{index}",  # Mistral's templates take only nine letters and digits.
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(values) if as_text else values},
        }
        for index, (name, values) in enumerate(PROBE_CALLS[:count])
    ]
