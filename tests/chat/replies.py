"""Parsing a reply as a client would get it."""

from inferry.chat.parser import ReplyParser


def every_split(text):
    """The text whole, a character at a time, and cut in two at every place."""
    in_two = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    return [[text], list(text), *in_two]


def parse_pieces(pieces, reply_format, options, cut=False):
    """The reasoning, the text, and each call's name and arguments."""
    parser = ReplyParser(reply_format, options)
    parts = []
    for index, piece in enumerate(pieces):
        last = index == len(pieces) - 1
        parser.feed(piece, last=last, cut=cut and last)
        parts.append(parser.take())
    deltas = [delta for part in parts for delta in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), join_calls(deltas)


def join_calls(deltas):
    """Each call's name and arguments. A call's first delta must bring an id of its own."""
    firsts = [delta for delta in deltas if delta.id is not None]
    assert [first.index for first in firsts] == sorted({delta.index for delta in deltas})
    assert len({first.id for first in firsts}) == len(firsts)
    return [
        (first.name, "".join(delta.arguments for delta in deltas if delta.index == index))
        for index, first in enumerate(firsts)
    ]
