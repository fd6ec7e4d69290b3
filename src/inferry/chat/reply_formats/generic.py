"""The format for a model with no call syntax, or with one that no other format parses.

The prompt asks for Hermes' calls, which many models have met, and a grammar enforces them.
"""

from inferry.chat.reply_formats.hermes import Hermes


class Generic(Hermes):
    name = "generic"
    always_guided = True
    spells_calls = True
