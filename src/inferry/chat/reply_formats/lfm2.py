"""The format of LFM2 and LFM2.5. The calls are a list in Python:

<|tool_call_start|>[f(a="x"), g(on=True)]<|tool_call_end|>
"""

import json

from inferry.chat import lark
from inferry.chat.reply_formats.syntax import literals
from inferry.chat.reply_formats.syntax.calls import Arguments, CallList, NamedCall, PastCall
from inferry.chat.reply_formats.syntax.parameters import Parameter
from inferry.chat.reply_formats.syntax.rules import Rules, either, repeated
from inferry.chat.reply_formats.syntax.tag_arguments import ANY_KEY
from inferry.chat.reply_formats.tagged import TaggedFormat
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.core.chat import Tool

# Some templates leave line breaks in a string as they are.
ANY_STRINGS = [rf"/{quote}([^{quote}\\]|\\[{quote}\\nrt])*{quote}/" for quote in "'\""]


class PythonArguments(Arguments):
    opening = "("

    def read(self, stream: ReplyStream, tool: Tool) -> Reading[bool]:
        copy_string = literals.copy_python_string
        return (
            yield from literals.copy_literal(
                stream, stream.add_arguments, copy_string, is_call=True
            )
        )

    def rule(self, tool: Tool, rules: Rules) -> str:
        objects = Parameter.root(tool).branches("object")
        listed = either([_members_rule(each, rules) for each in objects] or ['""'])
        return f'"(" {listed} ")"'

    def spell(self, call: PastCall) -> str:
        listed = []
        for key, value in call.members.items():
            is_word = value is None or isinstance(value, bool)
            listed.append(f"{key}={value if is_word else json.dumps(value, ensure_ascii=False)}")
        return "(" + ", ".join(listed) + ")"


def _members_rule(parent: Parameter, rules: Rules) -> str:
    if parent.takes_any_key:
        member = rules.rule(f'{ANY_KEY} "=" {_value_rule(parent.member(None))}')
        return repeated(member, 0, None, separator='", "')
    members = [
        lark.Member(f"{lark.literal(key + '=')} {_value_rule(parent.member(key))}", required)
        for key, required in parent.keys().items()
    ]
    return rules.members(members, '", "')


def _value_rule(parameter: Parameter) -> str:
    """JSON, which is what the templates write within a list or a dict; or Python's own spelling."""
    alternatives = [parameter.json_rule()]
    for branch in parameter.branches():
        alternatives += literals.python_constants(branch)
        if branch.is_any_string:
            alternatives += ANY_STRINGS
        elif branch.type == "string":
            words = [word for word in branch.schema.get("enum", []) if word.isidentifier()]
            alternatives += [lark.literal(f"'{word}'") for word in words]
    return either(alternatives)


class Lfm2(TaggedFormat):
    name = "lfm2"
    calls = CallList(
        "<|tool_call_start|>~[", NamedCall("$name", PythonArguments()), ", ", "]~<|tool_call_end|>"
    )
    invitation = "List of tools: "
