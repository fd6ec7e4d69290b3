"""Rearranges a conversation into one that its template renders whole, and in order.

Nothing is moved to an earlier place, since that would void the cached prompt from there on. Each
step passes over the messages once.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from inferry.chat.messages import Content, Json, concatenate, images_of, joined_text, text_part
from inferry.chat.reply_formats import GENERIC
from inferry.chat.reply_formats.base import ReplyFormat
from inferry.chat.reply_formats.syntax.calls import PastCall
from inferry.chat.traits import FILLER, TemplateTraits

TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, give its name and its arguments in exactly this form:\n{example}"
)
# Without these words, or with tags around its results, SmolLM2 never stops calling.
GENERIC_PERSONA = "You are a helpful assistant. "
GENERIC_ADVICE = (
    "\n\nMake one call at a time and wait for its result. "
    "If you need another function, call it with that result. "
    "Never make up what a function would return. "
    "When you have all that you need, reply to the user in plain words."
)
SYSTEM_ROLES = ("system", "developer")


def arrange(
    messages: list[Json], unlisted_tools: list[Json], form: ReplyFormat, traits: TemplateTraits
) -> list[Json]:
    """`unlisted_tools` are those that the template will not list. It may change the messages."""
    arranged = []
    for index, (message, results) in enumerate(_exchanges(messages)):
        _pair(message, results, form, index)
        arranged += _exchange(message, results, form, traits)
    if unlisted_tools:
        arranged = _with_tools(arranged, unlisted_tools, form)
    arranged = _alternating(_with_system_messages_placed(arranged, traits), traits)
    form.prepare_history(arranged)
    return arranged


def _exchanges(messages: list[Json]) -> Iterator[tuple[Json | None, list[Json]]]:
    """Each message that is no result, with the results that follow it."""
    message = None
    results: list[Json] = []
    for following in messages:
        if following["role"] == "tool":
            results.append(following)
            continue
        if message or results:
            yield message, results
        message, results = following, []
    if message or results:
        yield message, results


def _pair(message: Json | None, results: list[Json], form: ReplyFormat, place: int) -> None:
    """Gives each result the id and the name of its call: found by id, else name, else order."""
    calls = message.get("tool_calls", []) if message else []
    by_id: dict[str, int] = {}
    by_name: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        name = call["function"]["name"]
        given = call["id"] if by_id.setdefault(call["id"], index) == index else ""
        call["id"] = form.past_call_id(given, name, (place, index))
        by_name[name].append(index)
    by_id.pop("", None)

    answered = [by_id.pop(result.get("tool_call_id", ""), None) for result in results]
    taken = set(answered)
    in_order = deque(range(len(calls)))
    for position, result in enumerate(results):
        for waiting in (by_name[result.get("name", "")], in_order):
            while answered[position] is None and waiting:
                if (candidate := waiting.popleft()) not in taken:
                    answered[position] = candidate
                    taken.add(candidate)
    for result, found in zip(results, answered, strict=True):
        if found is None:  # It answers no call, and some templates still want an id.
            given = result.get("tool_call_id", "")
            result["tool_call_id"] = form.past_call_id(given, "", (place, len(calls)))
        else:
            result["tool_call_id"] = calls[found]["id"]
            result.setdefault("name", calls[found]["function"]["name"])
    # Many templates print no ids, so order is all that ties a result to its call. Images must
    # stay in the order in which the request has them.
    if not any(map(images_of, results)):
        order = {call["id"]: index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result["tool_call_id"], len(calls)))


def _exchange(
    message: Json | None, results: list[Json], form: ReplyFormat, traits: TemplateTraits
) -> list[Json]:
    """A message and its results, as the template takes them."""
    calls = message.get("tool_calls") if message else None
    if message and calls and (form.spells_calls or not traits.writes_calls):
        past = [PastCall(**call["function"], id=call["id"]) for call in message.pop("tool_calls")]
        message["content"] = concatenate([message["content"], form.spell_calls(past)], "\n")
    said = [message] if message else []

    pictures = []
    if results:
        before = "call" if calls else "assistant"
        if form.name == GENERIC.name or not traits.shows("user", before, "tool"):
            return [*_one_by_one(said, [], traits), _results_as_user_text(results)]
        if any(map(images_of, results)) and not traits.shows_images("tool"):
            pictures = [{"role": "user", "content": _take_images(results)}]
    return [*_one_by_one(said, results, traits), *pictures]


def _results_as_user_text(results: list[Json]) -> Json:
    reports = (
        concatenate([f"{result.get('name', 'The function')} returned: ", result["content"]])
        for result in results
    )
    return {"role": "user", "content": concatenate(reports, "\n\n")}


def _take_images(results: list[Json]) -> Content:
    images = []
    for result in results:
        images += images_of(result)
        result["content"] = [text_part(joined_text(result) or "The image follows.")]
    return images


def _one_by_one(said: list[Json], results: list[Json], traits: TemplateTraits) -> list[Json]:
    """Where a template takes one call a message, each call gets one, and is then answered."""
    calls = said[0].get("tool_calls", []) if said else []
    if len(calls) < 2 or traits.writes_several_calls:
        return [*said, *results]
    waiting = {call["id"]: call for call in calls}
    messages = []
    for result in results:
        if call := waiting.pop(result["tool_call_id"], None):
            messages.append(_calling(call))
        messages.append(result)
    messages += map(_calling, waiting.values())
    first = next(message for message in messages if "tool_calls" in message)
    first |= said[0] | {"tool_calls": first["tool_calls"]}
    return messages


def _calling(call: Json) -> Json:
    return {"role": "assistant", "content": [text_part("")], "tool_calls": [call]}


def _with_tools(messages: list[Json], tools: list[Json], form: ReplyFormat) -> list[Json]:
    """Lists the tools in the system message, and shows how to call one."""
    instructions = TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=form.spell_calls([PastCall("function_name", {"argument_name": "value"})]),
    )
    is_generic = form.name == GENERIC.name
    if is_generic:
        instructions += GENERIC_ADVICE
    if messages and messages[0]["role"] in SYSTEM_ROLES:
        messages[0]["content"] = concatenate([messages[0]["content"], instructions], "\n\n")
        return messages
    if is_generic:
        instructions = GENERIC_PERSONA + instructions
    return [{"role": "system", "content": [text_part(instructions)]}, *messages]


def _with_system_messages_placed(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """A system message becomes user text wherever the template would refuse, drop or move it."""
    for message in messages:
        if message["role"] == "developer" and not _knows_developer(traits):
            message["role"] = "system"
    count = next(
        (index for index, each in enumerate(messages) if each["role"] not in SYSTEM_ROLES),
        len(messages),
    )
    leading, rest = messages[:count], messages[count:]
    for message in rest:
        role = message["role"]
        if role in SYSTEM_ROLES and not _shows_late(role, traits):
            message["role"] = "user"
    if count > 1 and not traits.shows(leading[0]["role"], *_other_roles(leading), "user"):
        leading = [_merged(leading)]

    # Nemo's template writes the system message only into a last message that is the user's.
    ending = ("call", "tool") if rest and rest[-1]["role"] == "tool" else ()
    if leading and not traits.shows("system", "user", *ending):
        first = rest[:1] if rest and rest[0]["role"] == "user" else []
        return [_merged(leading + first) | {"role": "user"}, *rest[len(first) :]]
    return leading + rest


def _knows_developer(traits: TemplateTraits) -> bool:
    return traits.template.mentions("developer") and traits.shows("developer", "user")


def _other_roles(leading: list[Json]) -> list[str]:
    return sorted({message["role"] for message in leading[1:]})


def _shows_late(role: str, traits: TemplateTraits) -> bool:
    return traits.shows("user", "assistant", role, "user") and traits.shows("user", role)


def _merged(messages: list[Json]) -> Json:
    """One message for several, of which only the last has calls."""
    merged = messages[0] | messages[-1]
    merged["content"] = concatenate((message["content"] for message in messages), "\n\n")
    if thoughts := [message["reasoning"] for message in messages if "reasoning" in message]:
        merged["reasoning"] = "\n\n".join(thoughts)
    return merged


def _alternating(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """For a template that wants the user and the assistant to take turns."""
    arranged: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "user":
            if len(run) > 1 and not traits.shows("user", "user"):
                run = [_merged(run)]
            after_call = arranged and (
                arranged[-1]["role"] == "tool" or "tool_calls" in arranged[-1]
            )
            if after_call and not traits.shows("user", "call", "tool", "user"):
                arranged.append({"role": "assistant", "content": [text_part(FILLER)]})
        elif role == "assistant":
            if len(run) > 1 and not traits.shows("user", "assistant", "assistant"):
                run = _with_texts_merged(run)
            for message in run:
                is_silent = "tool_calls" not in message and message["content"] == [text_part("")]
                is_past = message is not messages[-1]
                if is_silent and is_past and not traits.shows("user", "silent", "user"):
                    message["content"] = [text_part(FILLER)]
        arranged += run
    return arranged


def _with_texts_merged(run: list[Json]) -> list[Json]:
    """Each of an assistant's messages that has no calls joins the next."""
    merged = []
    start = 0
    for end, message in enumerate(run, 1):
        if "tool_calls" in message or end == len(run):
            merged.append(_merged(run[start:end]))
            start = end
    return merged
