"""From tokens to text: characters, stop strings and loops."""

import random
from itertools import pairwise

import pytest

from inferry.chat.loop_guard import LoopGuard
from inferry.chat.parser import ReplyParser
from inferry.chat.reply import Reply
from inferry.chat.reply_formats import FORMATS
from inferry.chat.reply_formats.base import ReplyOptions
from inferry.core.chat import Tool
from tests.support import PROSE


def stream(pieces, stops=()):
    reply = Reply(0, list(stops), ReplyParser(None, ReplyOptions()))
    updates = []
    for token, piece in enumerate(pieces):
        if not reply.finish_reason:
            reply.add(token, piece)
            updates.append(reply.take())
    if not reply.finish_reason:
        reply.finish("length")
        updates.append(reply.take())
    return [update for update in updates if update]


def test_a_character_goes_out_whole_with_its_tokens():
    updates = stream([bytes([byte]) for byte in "a🙂é".encode() + "東".encode()[:2]])
    assert [(each.text, len(each.tokens)) for each in updates] == [
        ("a", 1),
        ("🙂", 4),
        ("é", 2),
        ("", 2),
    ]


@pytest.mark.parametrize(
    ("pieces", "texts", "stop"),
    [
        ([b"3, ", b"4", b",", b" 5", b"!"], ["3, ", ""], "4, 5"),
        ([b"3, 4, 5, 6"], ["3, "], "4, 5"),
        ([b"4", b", ", b"4, 6"], ["4, ", "4, 6", ""], None),
        ([b"x 4,"], ["x ", "4,"], None),
    ],
)
def test_no_part_of_a_stop_string_is_sent(pieces, texts, stop):
    updates = stream(pieces, ["4, 5"])
    assert "".join(update.text for update in updates) == "".join(texts)
    assert updates[-1].stop_reason == stop


def test_stops_do_not_depend_on_where_tokens_end():
    rng = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(rng.choices("abé", k=size)) for size in (14, 3, 5))
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        data = text.encode()
        cuts = [0, *sorted(rng.sample(range(len(data)), 5)), len(data)]
        updates = stream([data[a:b] for a, b in pairwise(cuts)], stops)
        assert "".join(update.text for update in updates) == (
            text[: min(ends)[1]] if ends else text
        )


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("It began. " + "I am a model. " * 40, True),
        ("la" * 300, True),
        (PROSE[1000:1240] * 6, True),
        ("\n" * 5000, True),
        ("| 0 " * 2000, True),
        ("Chapter one" + ". " * 40 + "7", False),
        ("| n/a | n/a | n/a |\n" * 60, False),
        ("2019, " * 100, True),
        ("Home | About us | " * 150, True),
        ("".join(f"<text><loc_{n}><loc_{n + 3}>The same</text>" for n in range(70)), True),
        ("".join(f"<text><loc_{n}><loc_{n + 3}>Name:</text>" for n in range(30)), False),
        (("<ecel>" * 32 + "<nl>") * 24, False),
        (("<fcel>none" * 10 + "<nl>") * 20, False),
        ("<text><loc_1><loc_9>Same line</text>\n" * 12, True),
        (PROSE[:30000], False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_loop_guard(text, loops):
    guard = LoopGuard()
    assert any(guard.is_looping(text[at : at + 3]) for at in range(0, len(text), 3)) == loops


@pytest.mark.parametrize(("ending", "reason"), [('is"}', "tool_calls"), ("", "stop")])
def test_a_call_that_an_end_token_cuts_short_is_not_ready_to_run(ending, reason):
    reply = Reply(0, [], ReplyParser(FORMATS["hermes"], ReplyOptions(tools=[Tool("f")])))
    reply.add(1, f'<tool_call>{{"name": "f", "arguments": {{"city": "Par{ending}'.encode())
    reply.end(2)
    assert reply.finish_reason == reason
