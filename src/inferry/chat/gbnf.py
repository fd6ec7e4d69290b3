"""From llama.cpp's GBNF to Lark, with llguidance's converter, in linear time."""

import re

from llguidance import gbnf_to_lark as converter

# A string or a class of characters, either of which may be unfinished; or a comment.
QUOTED_OR_COMMENT = re.compile(r'("(?:[^"\\]+|\\.)*+"?|\[(?:[^\]\\]+|\\.)*+\]?)|#[^\r\n]*', re.S)


def to_lark(grammar: str) -> str:
    # The converter would copy all the comments before a rule again for each further one.
    grammar = QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", grammar)
    rules = _used_first(converter.GrammarParser().parse(grammar))
    converter.resolve(rules)
    start = rules["start"]
    if start.alternatives.is_terminal():
        # llguidance takes quadratic time for the strings of a rule, and not for a terminal's.
        while start.name == "start" or start.name in rules:
            start.name = start.name.upper() + "_"
        return "\n".join([f"start: {start.name}", *map(str, rules.values())])
    return "\n".join(map(str, rules.values()))


def _used_first(rules: dict[str, converter.RuleNode]) -> dict[str, converter.RuleNode]:
    """Each rule after those that it uses. In any other order, `resolve` takes a pass for each."""
    ordered = {}
    seen = set()
    waiting = [(name, False) for name in rules]
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            ordered[name] = rules[name]
        elif name in rules and name not in seen:
            seen.add(name)
            waiting.append((name, True))
            waiting += [(used, False) for used in _names_in(rules[name])]
    return ordered


def _names_in(rule: converter.RuleNode) -> list[str]:
    names = []
    waiting: list[converter.ASTNode] = [rule]
    while waiting:
        node = waiting.pop()
        if isinstance(node, converter.RuleRefNode):
            names.append(node.name)
        else:
            waiting += node.children()
    return names
