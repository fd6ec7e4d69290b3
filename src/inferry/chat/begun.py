"""What a constraint must know of a reply that the request has begun."""

import re
from typing import NamedTuple

from inferry.core.requests import ChatPrompt, Prompt

CODE_FENCE = re.compile(r"\s*(```\w*\s*)?")
# A string, which may be unfinished, or white space.
STRING_OR_SPACE = re.compile(r'("(?:[^"\\]+|\\.?)*+"?)|([,:]?)(\s+)|[,:]', re.DOTALL)


class BegunReply(NamedTuple):
    """The text that the reply goes on from."""

    text: str = ""  # After any thinking.
    is_thinking: bool = False  # It has opened a thinking block, and not closed it.


def begun_reply(
    prompt: Prompt, rendered: str, thinking_tokens: tuple[str, str] | None
) -> BegunReply:
    """`rendered` is the prompt's text, whose template may have trimmed the final message."""
    if not (isinstance(prompt, ChatPrompt) and prompt.continue_final_message):
        return BegunReply()
    final = prompt.messages[-1]
    if final.role != "assistant":
        return BegunReply()
    text = "".join(part for part in final.parts if isinstance(part, str))
    if not rendered[-1:].isspace():
        text = text.rstrip()
    if thinking_tokens and text.lstrip().startswith(thinking_tokens[0]):
        _, closing, answer = text.partition(thinking_tokens[1])
        return BegunReply(answer.lstrip(), is_thinking=not closing)
    return BegunReply(text)


def as_our_json(text: str) -> str:
    """The beginning of some JSON, spaced as our grammars space it, and with no code fence."""
    fence = CODE_FENCE.match(text)
    assert fence
    text = text[fence.end() :]

    def respace(match: re.Match[str]) -> str:
        string, separator, _ = match.groups()
        if string:
            return string
        if separator is not None:
            return separator + " " if separator else ""
        is_last = match.end() == len(text)  # Then the model is yet to write the space.
        return match[0] if is_last else match[0] + " "

    return STRING_OR_SPACE.sub(respace, text)
