"""A loaded text model: it checks requests, and turns them into runs or answers."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from inferry.backends.base import TextBackend
from inferry.chat.choice import ChoiceRun, PromptSettings
from inferry.chat.conversation import Conversation
from inferry.chat.parser import END_THINK, THINK, ReplyParser, Thinking
from inferry.chat.prompts import Prompts
from inferry.checkpoints.advice import advice_for, sampling_defaults
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import QUOTE_MARK, Tokenizer
from inferry.core import checks
from inferry.core.errors import UnsupportedModelError
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Accepted, LogitsShape, Report
from inferry.core.requests import ChatPrompt, GenerateRequest, LogitsRequest, Prompt, TextPrompt
from inferry.core.results import Detokenization, TokenizerInfo
from inferry.core.sampling import Sampling
from inferry.engine.run import LogitsRun, Run

if TYPE_CHECKING:
    from inferry.chat.guidance import Guidance, Guide
    from inferry.chat.vision import Vision
    from inferry.core.chat import Tool


class Prepared(NamedTuple):
    """A request that is ready for the engine."""

    accepted: Accepted
    size: int  # How many runs there are.
    runs: Iterator[Run]
    reports: tuple[Report, ...] = ()


class TextModel:
    """Any thread may call it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: ModelOptions,
        backend: TextBackend,
        context: int,
        limits: Limits,
        executor: Executor,
    ) -> None:
        self._tokenizer = tokenizer = Tokenizer(checkpoint)
        if not tokenizer.spells_bytes:
            raise UnsupportedModelError(
                f"the tokenizer of {checkpoint.source} is neither byte-level nor SentencePiece"
            )
        vision, vocab_size = (
            _vision(checkpoint, tokenizer, backend, options, limits),
            backend.vocab_size,
        )
        advice = advice_for(checkpoint)
        placeholder = vision.placeholder if vision else None
        self._conversation = Conversation(
            checkpoint, tokenizer, options.tool_format, placeholder, advice.template
        )
        self.prompts = Prompts(tokenizer, self._conversation, vision, vocab_size, context, limits)
        self._vocab_size, self._context, self._executor = vocab_size, context, executor
        self._limits, self._supports_rollback = limits, backend.supports_rollback
        self._guidance: Guidance | None = None
        self._guidance_lock = threading.Lock()

        # Many chat checkpoints declare the end of a turn only in their tokenizer.
        declared = sampling_defaults(checkpoint)
        ends = [
            *(declared.end_token_ids or []),
            *map(tokenizer.token_id, [tokenizer.roles.get("eos_token", ""), *advice.end_tokens]),
        ]
        known = [token for token in dict.fromkeys(ends) if token is not None and token < vocab_size]
        self.defaults = options.defaults.over(
            msgspec.structs.replace(declared, end_token_ids=known)
        )
        self._check_token_ids(self.defaults)

    def tokenizer_info(self) -> TokenizerInfo:
        template = self._conversation.templates.get("default")
        return self._tokenizer.describe(template.source if template else None)

    def detokenize(self, tokens: list[int]) -> Detokenization:
        self._limits.enforce("tokenize_characters", len(tokens), "tokens", "tokens")
        self.prompts.check_tokens("tokens", tokens)
        return Detokenization(self._tokenizer.decode(tokens))

    def trim(self) -> None:
        self._guidance = None

    def prepare_logits(self, request: LogitsRequest) -> Prepared:
        encoded = self.prompts.encode(request.prompt)
        tokens = encoded.tokens.tolist()
        count = len(tokens)
        asked = range(count) if request.positions is None else request.positions
        if not 0 < len(asked) <= self._context:
            checks.refuse("positions", f"a list of 1 to {self._context} positions", asked)
        positions = [checks.integer("positions", each, -count, count - 1) % count for each in asked]
        shape = LogitsShape(tokens, len(positions), self._vocab_size)
        accepted = Accepted(count, self.prompts.held_bytes([encoded]))
        return Prepared(accepted, 1, iter([LogitsRun(encoded, positions)]), (shape,))

    def prepare_generation(self, request: GenerateRequest) -> Prepared:
        self._check_token_ids(request.sampling)
        briefs = [self._brief(request, prompt) for prompt in request.prompts]
        count = len(briefs) * request.n
        runs = (ChoiceRun(briefs[index // request.n], index) for index in range(count))
        prompts = [brief.prompt for brief in briefs]
        accepted = Accepted(
            sum(len(each.tokens) for each in prompts), self.prompts.held_bytes(prompts)
        )
        return Prepared(accepted, count, runs)

    def _check_token_ids(self, sampling: Sampling) -> None:
        for name in ("logit_bias", "end_token_ids", "stop_token_ids"):
            self.prompts.check_tokens(name, list(getattr(sampling, name) or []))

    def _brief(self, request: GenerateRequest, prompt: Prompt) -> PromptSettings:
        if isinstance(prompt, ChatPrompt) and prompt.or_text and not self._conversation.templates:
            prompt = TextPrompt(str(prompt.messages[0].content))
        tokenizer, is_chat = self._tokenizer, isinstance(prompt, ChatPrompt)
        # Evaluations send plain completions, and depend on the model's own distribution.
        defaults = self.defaults if is_chat else self.defaults.without_penalties()
        fallback = Sampling(temperature=request.fallback_temperature)
        sampling = request.sampling.over(defaults).over(fallback)
        if request.tool_choice.mode == "required":  # There is no text, and a call must be whole.
            sampling = msgspec.structs.replace(sampling, stop=None)
        tools = []
        if isinstance(prompt, ChatPrompt):
            if request.tool_choice.mode == "none":
                prompt = msgspec.structs.replace(prompt, tools=[])
            tools = prompt.tools

        tokens, text, *_ = encoded = self.prompts.encode(
            prompt, spare=int(sampling.max_tokens != 0)
        )
        room = self._context - len(tokens)
        continues = not isinstance(prompt, ChatPrompt) or prompt.continue_final_message
        thinking = "never" if continues else self._conversation.thinking(text or "")
        guide, thinking = self._guide(request, tools, sampling, thinking)
        spelling = self._conversation.tool_format if tools else None
        markers = [spelling.opening, spelling.closing] if spelling else []
        markers += [THINK, END_THINK] if thinking != "never" else []
        hidden = tokenizer.special.keys() - set(map(tokenizer.token_id, markers))
        echoed = ""
        if request.echo:
            echoed = tokenizer.decode(tokens.tolist()) if text is None else text
        names = [tool.name for tool in tools]
        return PromptSettings(
            request=request,
            tokenizer=tokenizer,
            prompt=encoded,
            prompt_text=echoed.replace(QUOTE_MARK, ""),
            sampling=sampling,
            seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
            max_tokens=room if sampling.max_tokens is None else min(room, sampling.max_tokens),
            hidden=hidden if request.skip_special_tokens else (),
            strip_first_space=tokenizer.strips_first_space and not continues and not guide,
            parser=partial(
                ReplyParser,
                thinking,
                spelling,
                names,
                request.tool_choice.parallel,
                exact=guide is not None,
            ),
            guide=guide,
            executor=self._executor,
            supports_rollback=self._supports_rollback,
        )

    def _guide(
        self, request: GenerateRequest, tools: "list[Tool]", sampling: Sampling, thinking: Thinking
    ) -> "tuple[Guide | None, Thinking]":
        """The guide, if the request needs one, and the thinking that it leaves room for."""
        constraint, choice = request.constraint, request.tool_choice
        if not (constraint or choice.mode == "required" or any(tool.strict for tool in tools)):
            return None, thinking
        from inferry.chat import grammars, guidance  # Most requests need neither.

        with self._guidance_lock:
            compiler = self._guidance or guidance.Guidance(
                self._tokenizer, self._vocab_size, self.defaults.ends
            )
            self._guidance = compiler
        if None in map(self._tokenizer.token_id, (THINK, END_THINK)):
            thinking = "never"
        grammar = ""
        if constraint:
            grammar = grammars.for_constraint(constraint)
            grammars.check_size(grammar, constraint.param, self._limits)
            guide = compiler.guide(grammar, constraint.param, sampling.ends, thinking)
        if tools:
            spelling = self._conversation.tool_format
            grammar = grammars.for_tools(tools, choice, spelling, compiler.special, grammar)
            grammars.check_size(grammar, "tools", self._limits)
            guide = compiler.guide(grammar, "tools", sampling.ends, thinking)
        return guide, thinking


def _vision(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    backend: TextBackend,
    options: ModelOptions,
    limits: Limits,
) -> "Vision | None":
    if not (backend.tower or backend.processor):
        return None
    from inferry.chat.vision import ProcessedVision, TiledVision  # Slow to import.

    if backend.tower:
        return TiledVision(checkpoint, tokenizer, backend.tower, limits, options.upscale)
    assert backend.processor
    checks.one_of("upscale, on the torch backend,", options.upscale, [True])
    return ProcessedVision(checkpoint, tokenizer, backend.processor, limits)
