"""Stored responses: what is kept of each, and how a later request's references are looked up.

A stored response has three parts: `response`, its `output`, and the `input` items. That input is
the whole conversation before it, so a response does not depend on any other.
"""

import re
from typing import Any

import msgspec

from inferry.core import checks
from inferry.core.errors import InferryError
from inferry.protocols.call import Call
from inferry.protocols.errors import HttpError
from inferry.protocols.fields import Json
from inferry.protocols.openai.responses.body import InputItem, PlacedItem, ResponsesBody
from inferry.protocols.openai.responses.listing import describe_items
from inferry.protocols.reply_store import KEY_CHARACTERS, key_of

BYTES_PER_BYTE = 6  # A part lives as bytes, as Python values, and then in the new request.
_ITEM_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{KEY_CHARACTERS}}})[0-9a-f]+")  # See `new_item_id`.


class StoredResponses:
    """One call's view of the store. Its methods wait for the disk, so call them in a thread."""

    def __init__(self, call: Call) -> None:
        self._store = call.reply_store
        self._reservation = call.reservation
        self._limits = call.supervisor.limits
        self._items_by_id: dict[tuple[str, str], dict[str, Json]] = {}  # By key and part.
        self._history_bytes = 0

    def will_store(self, body: ResponsesBody) -> bool:
        """As at OpenAI, a request that leaves `store` out is stored."""
        if body.store and not self._store:
            checks.refuse("store", f"false, since {self._why_missing()}", body.store)
        return self._store is not None and body.store is not False

    def save(self, items: list[PlacedItem], response: Json) -> bool:
        """Returns whether the response was stored."""
        assert self._store
        parts = {
            "response": response | {"output": []},
            "output": response["output"],
            "input": describe_items([item for _, item in items], response["id"]),
        }
        encoded = {name: msgspec.json.encode(part) for name, part in parts.items()}
        return self._store.save(key_of(response["id"]), encoded)

    def response(self, response_id: str) -> Json:
        response: Json = self._require(response_id, "response")
        return response | {"output": self._require(response_id, "output")}

    def input_items(self, response_id: str) -> list[Json]:
        items: list[Json] = self._require(response_id, "input")
        return items

    def delete(self, response_id: str) -> None:
        if not (self._store and self._store.delete(key_of(response_id))):
            raise self._not_found(response_id)

    def conversation(self, body: ResponsesBody) -> list[PlacedItem]:
        """The previous response's items, and then the body's, with each reference looked up."""
        items = []
        if body.previous_response_id is not None:
            items = self._previous_items(body.previous_response_id)
        given = body.input
        if isinstance(given, str):
            given = [InputItem(role="user", content=given)]
        if not (given or items):
            checks.refuse("input", "text or a list of at least one item", given)
        for index, item in enumerate(given or []):
            place = f"input[{index}]"
            is_reference = item.kind == "item_reference"
            items.append(PlacedItem(place, self._look_up(item, place) if is_reference else item))
        return items

    def _previous_items(self, response_id: str) -> list[PlacedItem]:
        param = "previous_response_id"
        items = []
        for part in ("input", "output"):
            found = self._read(key_of(response_id), part)
            if found is None:
                raise self._bad_reference("previous_response_not_found", param, response_id)
            for index, item in enumerate(found):
                items.append(PlacedItem(f"{param}.{part}[{index}]", self._take(item, param)))
        return items

    def _look_up(self, reference: InputItem, place: str) -> InputItem:
        item_id = reference.id or checks.refuse(f"{place}.id", "an item's id", None)
        if match := _ITEM_ID.fullmatch(item_id):
            for part in ("output", "input"):
                if item := self._items_in(match[1], part).get(item_id):
                    return self._take(item, "input")
        raise self._bad_reference("item_not_found", place, item_id)

    def _items_in(self, key: str, part: str) -> dict[str, Json]:
        if (key, part) not in self._items_by_id:
            items = self._read(key, part) or []
            self._items_by_id[key, part] = {item["id"]: item for item in items}
        return self._items_by_id[key, part]

    def _take(self, item: Json, param: str) -> InputItem:
        """A short body may refer to much, so what it brings in has the limit of a body."""
        self._history_bytes += len(msgspec.json.encode(item))
        self._limits.enforce("body_bytes", self._history_bytes, param, "bytes of stored items")
        return msgspec.convert(item, InputItem)

    def _read(self, key: str, part: str) -> Any:
        def reserve(size: int) -> None:
            self._reservation.grow(BYTES_PER_BYTE * size, "a stored response")

        data = self._store.read(key, part, reserve) if self._store else None
        return None if data is None else msgspec.json.decode(data)

    def _require(self, response_id: str, part: str) -> Any:
        found = self._read(key_of(response_id), part)
        if found is None:
            raise self._not_found(response_id)
        return found

    def _not_found(self, response_id: str) -> InferryError:
        message = f"there is no response {response_id[:200]!r}: {self._why_missing()}"
        return HttpError(404, "response_not_found", message)

    def _bad_reference(self, code: str, param: str, missing_id: str) -> InferryError:
        error = HttpError(
            400,
            code,
            f"{param} refers to {missing_id[:200]!r}, which is not stored: {self._why_missing()}. "
            "Send the whole conversation as input, as clients do with store: false",
        )
        error.param = param
        return error

    def _why_missing(self) -> str:
        if self._store:
            return "it was never stored, or has expired, been deleted or been damaged"
        return "nothing is stored for a batch's row, or by a server with --no-store-responses"
