"""The items of a response's output, and the events that build each one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from inferry.protocols.fields import Json
from inferry.protocols.openai.responses.custom_input import CustomInput
from inferry.protocols.openai.responses.listing import new_item_id
from inferry.protocols.openai.responses.reasoning import encode_reasoning
from inferry.protocols.openai.responses.tools import Callee


class OutputItem(ABC):
    """One item of a response's output, which makes the events that open, extend and close it.

    Every event is a snapshot: nothing in it changes afterwards.
    """

    kind: ClassVar[str]

    def __init__(self, index: int, response_id: str) -> None:
        self._index = index
        self._id = new_item_id(self.kind, response_id)
        self._status = "in_progress"
        self._pieces: list[str] = []

    def describe(self) -> Json:
        return {"id": self._id, "type": self.kind, "status": self._status} | self._fields()

    def open(self) -> Iterator[Json]:
        yield self._item_event("added")

    def close(self, status: str) -> Iterator[Json]:
        self._status = status
        yield from self._closing()
        yield self._item_event("done")

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _closing(self) -> Iterator[Json]: ...

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {
            "type": f"response.{name}",
            "item_id": self._id,
            "output_index": self._index,
        } | fields

    def _item_event(self, name: str) -> Json:
        kind = f"response.output_item.{name}"
        return {"type": kind, "output_index": self._index, "item": self.describe()}


class CallItem(OutputItem):
    """A call of a tool."""

    def __init__(self, index: int, response_id: str, call_id: str, callee: Callee) -> None:
        super().__init__(index, response_id)
        self._call = {"call_id": call_id, "name": callee.name}
        if callee.namespace:
            self._call["namespace"] = callee.namespace

    @abstractmethod
    def add(self, arguments: str) -> Iterator[Json]:
        """Takes more of the JSON arguments that the model writes."""


class FunctionCallItem(CallItem):
    kind = "function_call"

    def add(self, arguments: str) -> Iterator[Json]:
        self._pieces.append(arguments)
        yield self._event("function_call_arguments.delta", delta=arguments)

    def _fields(self) -> Json:
        return self._call | {"arguments": self._text}

    def _closing(self) -> Iterator[Json]:
        name = self._call["name"]
        yield self._event("function_call_arguments.done", name=name, arguments=self._text)


class CustomCallItem(CallItem):
    kind = "custom_tool_call"

    def __init__(self, index: int, response_id: str, call_id: str, callee: Callee) -> None:
        super().__init__(index, response_id, call_id, callee)
        self._input = CustomInput()

    def add(self, arguments: str) -> Iterator[Json]:
        yield from self._delta(self._input.add(arguments))

    def _delta(self, text: str) -> Iterator[Json]:
        if text:
            self._pieces.append(text)
            yield self._event("custom_tool_call_input.delta", delta=text)

    def _fields(self) -> Json:
        return self._call | {"input": self._text}

    def _closing(self) -> Iterator[Json]:
        if self._status == "completed":
            yield from self._delta(self._input.finish())
        yield self._event("custom_tool_call_input.done", input=self._text)


class _TextItem(OutputItem):
    """An item with one part of text."""

    part_type: ClassVar[str]

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _delta(self, text: str, **more: object) -> Json:
        self._pieces.append(text)
        return self._event(f"{self.part_type}.delta", content_index=0, delta=text, **more)

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _content(self) -> list[Json]:
        return [] if self._status == "in_progress" else [self._part()]

    def _closing(self) -> Iterator[Json]:
        part = self._part()
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._event(f"{self.part_type}.done", content_index=0, **whole)
        yield self._event("content_part.done", content_index=0, part=part)


class ReasoningItem(_TextItem):
    """The model's thinking. Many clients show only a summary, so it may be its own summary too."""

    kind = "reasoning"
    part_type = "reasoning_text"

    def __init__(self, index: int, response_id: str, *, summarized: bool, encoded: bool) -> None:
        super().__init__(index, response_id)
        self._summarized = summarized
        self._encoded = encoded

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield from self._summary_event("part.added", part=self._summary())

    def add(self, text: str) -> Iterator[Json]:
        yield self._delta(text)
        yield from self._summary_event("text.delta", delta=text)

    def _closing(self) -> Iterator[Json]:
        yield from super()._closing()
        yield from self._summary_event("text.done", text=self._text)
        yield from self._summary_event("part.done", part=self._summary())

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self._text}

    def _summary_event(self, name: str, **fields: object) -> Iterator[Json]:
        if self._summarized:
            yield self._event(f"reasoning_summary_{name}", summary_index=0, **fields)

    def _fields(self) -> Json:
        fields: Json = {"summary": [], "content": self._content()}
        if self._status != "in_progress":
            if self._summarized:
                fields["summary"] = [self._summary()]
            if self._encoded:
                fields["encrypted_content"] = encode_reasoning(self._text)
        return fields


class MessageItem(_TextItem):
    kind = "message"
    part_type = "output_text"

    def __init__(self, index: int, response_id: str) -> None:
        super().__init__(index, response_id)
        self._logprobs: list[msgspec.Raw] = []

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> Json:
        self._logprobs += logprobs
        return self._delta(text, logprobs=logprobs)

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs.copy()}

    def _fields(self) -> Json:
        return {"role": "assistant", "content": self._content()}
