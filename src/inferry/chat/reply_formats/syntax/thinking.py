"""Thinking that stands between two tags, at the start of a reply."""

from typing import NamedTuple


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    switch: str = ""  # A token that turns thinking on when a system message holds it.


THINK = ThinkingTags("<think>", "</think>")
