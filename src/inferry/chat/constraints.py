"""Finds the guide that holds a reply to its request's constraint and tools."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from inferry.chat.begun import as_our_json
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.chat import Tool
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.core.requests import Constraint, GenerateRequest

if TYPE_CHECKING:  # Most requests need no grammar, so llguidance is imported on first use.
    from inferry.chat.guidance import GrammarCompiler, Guide


def needs_guide(request: GenerateRequest, tools: Sequence[Tool], reply_format: ReplyFormat) -> bool:
    if request.constraint:
        return True
    always = request.tool_choice.mode == "required" or reply_format.always_guided
    return any(always or tool.strict for tool in tools)


class Enforcement(NamedTuple):
    """A guide, and the names of those parts of the tools' schemas that it does not enforce."""

    guide: "Guide"
    unenforced: list[str]


class GuideFactory:
    """Makes the guides of one model. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, ends: list[int], limits: Limits
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._ends = ends
        self._limits = limits
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def guide(
        self,
        constraint: Constraint | None,
        reply_format: ReplyFormat | None,
        options: ReplyOptions,
        ends: Collection[int],
        begun: str = "",
    ) -> Enforcement:
        """A plain completion has no reply format, and its constraint is its whole grammar.

        `begun` is the text that the reply goes on from.
        """
        from inferry.chat import grammars

        compiler = self._load_compiler()
        thinking_tokens = reply_format.thinking_tokens if reply_format else None

        def compile_guide(grammar: str, param: str) -> "Guide":
            return compiler.guide(grammar, param, ends, options.thinking, thinking_tokens)

        answer = None
        param = "tools"
        if constraint:
            answer = grammars.for_constraint(constraint, self._limits)
            guide = compile_guide(answer, constraint.param)  # So its faults bear its own name.
            if reply_format is None or _resumes(guide, constraint, begun, compiler):
                return Enforcement(guide, [])
            if not options.tools:
                param = constraint.param
        assert reply_format
        enforceable = grammars.enforceable_tools(options.callable_tools, self._limits)
        options = replace(options, tools=enforceable.tools)
        grammar = reply_format.grammar(options, answer, compiler.special_token)
        return Enforcement(compile_guide(grammar, param), enforceable.unenforced)

    def trim(self) -> None:
        """Frees the compiler and its grammars, until a request needs them again."""
        self._compiler = None

    def _load_compiler(self) -> "GrammarCompiler":
        from inferry.chat.guidance import GrammarCompiler

        with self._lock:
            compiler = self._compiler
            if compiler is None:
                compiler = GrammarCompiler(self._tokenizer, self._vocab_size, self._ends)
                self._compiler = compiler
            return compiler


def _resumes(
    guide: "Guide", constraint: Constraint, begun: str, compiler: "GrammarCompiler"
) -> bool:
    """Moves the guide past a begun reply, if that is the beginning of what the constraint allows.

    Any other text is taken for a preamble, unless it is JSON, which a second value would spoil.
    """
    is_json = constraint.kind == "json_schema"
    if is_json:
        begun = as_our_json(begun)
    if not begun:
        return False
    if guide.resume(compiler.spell(begun)):
        return True
    if is_json and begun[0] in "{[":
        raise InvalidRequestError(
            f"the begun reply cannot be continued so that it fits {constraint.param}",
            param=constraint.param,
        )
    return False
