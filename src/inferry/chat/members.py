"""The grammar of an object's members, in whatever syntax."""

from collections.abc import Sequence
from typing import NamedTuple

# The rules take a parameter of 64 bits. Its lowest count the required members that have been
# written, and each of the rest says whether an optional one has.
COUNT_BITS = 12
PARAMETER_BITS = 64
COUNT = f"[0:{COUNT_BITS}]"


class Member(NamedTuple):
    """One key of an object with its value."""

    expression: str
    required: bool


def members(name: str, listed: Sequence[Member], separator: str = "", other: str = "") -> list[str]:
    """Lark rules that define `name`: these members, with the expression `separator` between them.

    The required ones come in their order. An optional one may come anywhere, since a model that
    has passed its place would otherwise lose it, and only once, while the parameter's bits last.
    Any number of members that match the expression `other` may follow the last required one.
    """
    required = [member.expression for member in listed if member.required]
    optional = [member.expression for member in listed if not member.required]
    rules = []
    steps = []  # Each is a member, and what may follow it.
    for index, expression in enumerate(required):
        rules.append(f"{name}_required_{index}: {expression}")
        following = f"{name}_later::incr({COUNT}) %if eq({COUNT}, {index})"
        steps.append(f"{name}_required_{index} {following}")
    for bit, expression in enumerate(optional, COUNT_BITS):
        rules.append(f"{name}_optional_{bit}: {expression}")
        following = f"{name}_later::_"
        if bit < PARAMETER_BITS:
            following = f"{name}_later::set_bit({bit}) %if bit_clear({bit})"
        steps.append(f"{name}_optional_{bit} {following}")
    if_complete = f"%if eq({COUNT}, {len(required)})"
    if other:
        rules.append(f"{name}_other: {other}")
        steps.append(f"{name}_other {name}_later::_ {if_complete}")
    if not steps:
        return [f'{name}: ""']
    # Each step has its own separator, so that none can be written when no member is left.
    later_steps = [f"{separator} {step}" for step in steps]
    return [
        f"{name}: {name}_first::0x0" + ("" if required else ' | ""'),
        f"{name}_first::_: " + " | ".join(steps),
        f"{name}_later::_: " + " | ".join([*later_steps, f'"" {if_complete}']),
        *rules,
    ]
