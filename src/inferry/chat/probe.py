"""Chooses a model's reply format: the one that parses back what its chat template writes."""

import json
import os
from collections.abc import Callable

from inferry.chat.parser import ReplyParser
from inferry.chat.reply_formats import FORMATS, GENERIC
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions
from inferry.chat.reply_formats.syntax import markup
from inferry.chat.reply_formats.syntax.thinking import THINK, ThinkingTags
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import Parsed
from inferry.chat.traits import FIRST, PROBE_CALLS, PROBE_PARAMETERS, SECOND, TemplateTraits
from inferry.core.chat import Tool

_OPTIONS = ReplyOptions("optional", [Tool(name, None, PROBE_PARAMETERS) for name, _ in PROBE_CALLS])


def choose_format(name: str, traits: TemplateTraits) -> ReplyFormat:
    """The format of this name; for `auto`, the template's own, or else the generic one."""
    if name != "auto":
        return FORMATS[name]
    conversation, count = traits.sample_calls()
    if not conversation:
        # The template writes no calls, but it may tell the model how to.
        invited = (each for each in FORMATS.values() if each.invitation)
        return next(
            (each for each in invited if str(each.invitation) in traits.tool_prompt), GENERIC
        )
    prompt = traits.sample_prompt()
    with_text = traits.sample_text()
    calls, text = reply_in(conversation, prompt), reply_in(with_text, prompt)
    between_turns = with_text.rpartition(FIRST)[2] + prompt.rpartition(FIRST)[2]
    for each in FORMATS.values():
        finds_calls = each.resembles(calls) and _finds_calls(each, calls, count, between_turns)
        if finds_calls and _parse(each, text).text.lstrip().startswith(SECOND):
            return each
    return GENERIC


def reply_in(conversation: str, prompt: str, question: str = FIRST) -> str:
    """What follows the prompt in a conversation. Templates may rewrite the end of the prompt."""
    conversation, prompt = conversation.rpartition(question)[2], prompt.rpartition(question)[2]
    shared = len(os.path.commonprefix([conversation, prompt]))  # noqa: RUF071 (it is text)
    for token in markup.TOKEN.finditer(conversation):
        if token.start() < shared < token.end():
            return conversation[token.start() :]
    return conversation[shared:]


def _finds_calls(reply_format: ReplyFormat, reply: str, count: int, between_turns: str) -> bool:
    """Whether it finds exactly the probe's calls, and leaves only what stands between any turns."""
    parsed = _parse(reply_format, reply)
    try:
        found = [(call.name, json.loads(call.arguments)) for call in parsed.calls]
    except ValueError:
        return False
    left_over = markup.tokens(parsed.text) + markup.TOKEN.sub(" ", parsed.text).split()
    return found == PROBE_CALLS[:count] and all(word in between_turns for word in left_over)


def _parse(reply_format: ReplyFormat, reply: str) -> Parsed:
    for token in reply_format.end_tokens:
        reply = reply.partition(token)[0]
    parser = ReplyParser(reply_format, _OPTIONS)
    parser.feed(reply, last=True)
    return parser.take()


def thinking_tags(reply_format: ReplyFormat, traits: TemplateTraits) -> ThinkingTags | None:
    """The tags that the template writes or asks for: the format's own, or else another family's."""
    if not isinstance(reply_format, TaggedFormat):
        return None
    prompt = traits.sample_prompt(reply_format.thinking_variables(True, None))
    written = traits.template.source + prompt
    own = reply_format.thinking
    if own and own.opening in written:
        return own
    for tags in (own, *(each.thinking for each in FORMATS.values())):
        if tags and tags.closing in written and (tags.opening in written or tags == own):
            return tags
    return THINK if THINK.opening in written else None


def format_for(name: str, traits: TemplateTraits, is_token: Callable[[str], bool]) -> ReplyFormat:
    """The reply format of one model, with its thinking tags."""
    chosen = choose_format(name, traits)
    # A model may think although its template does not know it, if its vocabulary has the tags.
    known = (tags for tags in (chosen.thinking, THINK) if tags and is_token(tags.opening))
    return chosen.with_thinking(thinking_tags(chosen, traits) or next(known, None), is_token)
