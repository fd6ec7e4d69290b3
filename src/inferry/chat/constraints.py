"""Finds the guide that holds a reply to its request's constraint and tools."""

import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.chat import Tool
from inferry.core.limits import Limits
from inferry.core.requests import Constraint, GenerateRequest

if TYPE_CHECKING:  # Most requests need no grammar, so llguidance is imported on first use.
    from inferry.chat.guidance import GrammarCompiler, Guide


def needs_guide(request: GenerateRequest, tools: Sequence[Tool], reply_format: ReplyFormat) -> bool:
    if request.constraint:
        return True
    always = request.tool_choice.mode == "required" or reply_format.always_guided
    return any(always or tool.strict for tool in tools)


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
    ) -> "Guide":
        """A plain completion has no reply format, and its constraint is its whole grammar."""
        from inferry.chat import grammars

        compiler = self._load_compiler()
        thinking_tokens = reply_format.thinking_tokens if reply_format else None

        def compile_guide(grammar: str, param: str) -> "Guide":
            return compiler.guide(grammar, param, ends, options.thinking, thinking_tokens)

        answer = None
        param = "tools"
        if constraint:
            answer = grammars.for_constraint(constraint)
            grammars.check_size(answer, constraint.param, self._limits)
            if options.tools:
                compile_guide(answer, constraint.param)  # So that its faults bear its own name.
            else:
                param = constraint.param
        if reply_format is None:
            assert answer is not None
            return compile_guide(answer, param)
        grammar = reply_format.grammar(options, answer, compiler.special_token)
        grammars.check_size(grammar, param, self._limits)
        return compile_guide(grammar, param)

    def can_guide_thinking(self, reply_format: ReplyFormat) -> bool:
        """A guide tells where thinking begins and ends by a token, so each tag must have one."""
        tags = reply_format.thinking_tokens or ()
        return all(self._tokenizer.token_id(tag) is not None for tag in tags)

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
