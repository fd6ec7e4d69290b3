"""The items of a response's output, and the events that build each one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from inferry.protocols.fields import Json


class OutputItem(ABC):
    """One item of a response's output, which makes the events that open, extend and close it.

    Every event is a snapshot: nothing in it changes afterwards.
    """

    id_prefix: ClassVar[str]

    def __init__(self, index: int, key: str) -> None:
        self._index = index
        self._id = f"{self.id_prefix}_{key}"
        self._status = "in_progress"
        self._pieces: list[str] = []

    def describe(self) -> Json:
        return {"id": self._id, "status": self._status} | self._fields()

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
    id_prefix = "fc"

    def __init__(self, index: int, key: str, call_id: str, name: str) -> None:
        super().__init__(index, key)
        self._call_id = call_id
        self._name = name

    def add(self, arguments: str) -> Json:
        self._pieces.append(arguments)
        return self._event("function_call_arguments.delta", delta=arguments)

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, "arguments": self._text}
        return {"type": "function_call"} | call

    def _closing(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", name=self._name, arguments=self._text)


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
    id_prefix = "rs"
    part_type = "reasoning_text"

    def add(self, text: str) -> Json:
        return self._delta(text)

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class MessageItem(_TextItem):
    id_prefix = "msg"
    part_type = "output_text"

    def __init__(self, index: int, key: str) -> None:
        super().__init__(index, key)
        self._logprobs: list[msgspec.Raw] = []

    def add(self, text: str, logprobs: list[msgspec.Raw]) -> Json:
        self._logprobs += logprobs
        return self._delta(text, logprobs=logprobs)

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs.copy()}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}
