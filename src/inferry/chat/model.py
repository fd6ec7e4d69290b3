"""A loaded text model: it checks requests, and turns them into runs or answers."""

import secrets
from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from inferry.backends.base import TextBackend
from inferry.chat.begun import BegunReply, begun_reply
from inferry.chat.choice import ChoiceRun, PromptSettings
from inferry.chat.constraints import GuideFactory, needs_guide
from inferry.chat.prompts import PromptEncoder
from inferry.chat.renderer import ChatRenderer
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions, Thinking
from inferry.checkpoints.advice import advice_for, sampling_defaults
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.tokenizer import QUOTE_MARK, Tokenizer
from inferry.core import checks
from inferry.core.errors import UnsupportedModelError
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Accepted, LogitsShape, Report
from inferry.core.requests import (
    ChatPrompt,
    GenerateRequest,
    InfillPrompt,
    LogitsRequest,
    Prompt,
    TextPrompt,
    TokenPrompt,
)
from inferry.core.results import Detokenization, TokenizerInfo
from inferry.core.sampling import NO_LIMIT, RANDOM_SEED, Sampling
from inferry.engine.run import EncodedPrompt, LogitsRun, Run

if TYPE_CHECKING:
    from inferry.chat.guidance import Guide
    from inferry.chat.vision import Vision


class Prepared(NamedTuple):
    """A request that is ready for the engine."""

    accepted: Accepted
    size: int  # How many runs there are.
    runs: Iterator[Run]
    reports: tuple[Report, ...] = ()


@dataclass
class _Shared:
    """What a request's prompts have in common, which is made once for each kind of prompt."""

    sampling: dict[type, Sampling] = field(default_factory=dict)
    completion_guides: "dict[type, Guide]" = field(default_factory=dict)
    unenforced: list[str] = field(default_factory=list)


class TextModel:
    """All of a text model but its weights: the tokenizer, chat template, grammars and defaults.

    Any thread may call it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: ModelOptions,
        backend: TextBackend,
        context: int,
        limits: Limits,
        executor: Executor,
    ) -> None:
        self._context = context
        self._limits = limits
        self._executor = executor
        self._vocab_size = backend.vocab_size
        self._supports_rollback = backend.supports_rollback
        self._tokenizer = tokenizer = Tokenizer(checkpoint)
        if not tokenizer.spells_bytes:
            raise UnsupportedModelError(
                f"the tokenizer of {checkpoint.source} is neither byte-level nor SentencePiece"
            )
        vision = _load_vision(checkpoint, tokenizer, backend, options, limits)
        placeholder = vision.placeholder if vision else None
        advice = advice_for(checkpoint)
        self._skips_special_tokens = advice.skip_special_tokens
        self._renderer = ChatRenderer(
            checkpoint, tokenizer, options.tool_format, placeholder, advice.template
        )
        self.prompts = PromptEncoder(
            checkpoint,
            tokenizer,
            self._renderer,
            vision,
            self._vocab_size,
            context,
            limits,
            backend.why_no_tower,
        )

        declared = sampling_defaults(checkpoint)
        ends = self._end_tokens(declared.end_token_ids or [], advice.end_tokens)
        biases = (declared.logit_bias or {}).items()
        known_biases = {token: bias for token, bias in biases if token < self._vocab_size}
        declared = msgspec.structs.replace(
            declared, end_token_ids=ends, logit_bias=known_biases or None
        )
        self.defaults = options.defaults.over(declared)
        self._check_token_ids(self.defaults)
        self._guides = GuideFactory(tokenizer, self._vocab_size, self.defaults.ends, limits)

    def tokenizer_info(self) -> TokenizerInfo:
        template = self._renderer.templates.get("default")
        return self._tokenizer.describe(template.source if template else None)

    def detokenize(self, tokens: list[int]) -> Detokenization:
        self._limits.enforce("tokenize_characters", len(tokens), "tokens", "tokens")
        self.prompts.check_tokens("tokens", tokens)
        self._check_decoded_size("tokens", [tokens])
        return Detokenization(self._tokenizer.decode(tokens))

    def trim(self) -> None:
        """Frees what an idle model can make again."""
        self._guides.trim()

    def prepare_logits(self, request: LogitsRequest) -> Prepared:
        encoded = self.prompts.encode(request.prompt)
        tokens = encoded.tokens.tolist()
        count = len(tokens)
        asked = range(count) if request.positions is None else request.positions
        if not 0 < len(asked) <= self._context:
            checks.refuse("positions", f"a list of 1 to {self._context} positions", asked)
        # A negative position counts from the end.
        positions = [checks.integer("positions", each, -count, count - 1) % count for each in asked]
        shape = LogitsShape(tokens, len(positions), self._vocab_size)
        accepted = Accepted(count, self.prompts.held_bytes([encoded]))
        return Prepared(accepted, 1, iter([LogitsRun(encoded, positions)]), (shape,))

    def prepare_generation(self, request: GenerateRequest) -> Prepared:
        self._check_token_ids(request.sampling)
        if request.echo:
            echoed = [each.tokens for each in request.prompts if isinstance(each, TokenPrompt)]
            self._check_decoded_size("prompt", echoed)
        shared = _Shared()
        settings = [self._prompt_settings(request, prompt, shared) for prompt in request.prompts]
        count = len(settings) * request.n
        runs = (ChoiceRun(settings[index // request.n], index) for index in range(count))
        prompts = [each.prompt for each in settings]
        prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        accepted = Accepted(
            prompt_tokens, self.prompts.held_bytes(prompts), unenforced=shared.unenforced
        )
        return Prepared(accepted, count, runs)

    def _end_tokens(self, declared: list[int], advised: list[str]) -> list[int]:
        """Many chat checkpoints declare the end of a turn only in their tokenizer."""
        spellings = [
            self._tokenizer.roles.get("eos_token", ""),
            *advised,
            *self._renderer.reply_format.end_tokens,
        ]
        tokens = dict.fromkeys([*declared, *map(self._tokenizer.token_id, spellings)])
        return [token for token in tokens if token is not None and token < self._vocab_size]

    def _check_decoded_size(self, param: str, lists: list[list[int]]) -> None:
        size = sum(map(self._tokenizer.decoded_size, lists))
        self._limits.enforce("detokenize_bytes", size, param, "bytes of text")

    def _check_token_ids(self, sampling: Sampling) -> None:
        for name in ("logit_bias", "end_token_ids", "stop_token_ids"):
            self.prompts.check_tokens(name, list(getattr(sampling, name) or []))

    def _prompt_settings(
        self, request: GenerateRequest, prompt: Prompt, shared: _Shared
    ) -> PromptSettings:
        prompt = self._prompt_to_show(request, prompt)
        kind = type(prompt)
        if kind not in shared.sampling:
            shared.sampling[kind] = self._sampling(request, prompt)
        sampling = shared.sampling[kind]
        encoded = self.prompts.encode(prompt, spare=0 if sampling.max_tokens == 0 else 1)
        if self.prompts.drops_images(prompt):
            shared.unenforced.append("messages.content.image")
        max_tokens = self._context - len(encoded.tokens)
        if sampling.max_tokens is not None:
            max_tokens = min(max_tokens, sampling.max_tokens)

        reply_format = self._renderer.reply_format if isinstance(prompt, ChatPrompt) else None
        tags = reply_format.thinking if reply_format else None
        begun = begun_reply(prompt, encoded.text or "", tags[:2] if tags else None)
        options = self._reply_options(request, prompt, encoded, begun)
        guide = shared.completion_guides.get(kind)
        if options.guided and guide is None:
            guide, unenforced = self._guides.guide(
                request.constraint, reply_format, options, sampling.ends, begun.text
            )
            shared.unenforced += unenforced
            if reply_format is None:
                shared.completion_guides[kind] = guide
        strips_space = self._tokenizer.strips_first_space and _begins_message(prompt) and not guide
        return PromptSettings(
            request=request,
            tokenizer=self._tokenizer,
            prompt=encoded,
            echo_text=self._echo_text(encoded) if request.echo else "",
            sampling=sampling,
            seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
            max_tokens=max_tokens,
            hidden_tokens=self._hidden_tokens(request, reply_format, options),
            strip_first_space=strips_space,
            reply_format=reply_format,
            reply_options=options,
            guide=guide,
            executor=self._executor,
            supports_rollback=self._supports_rollback,
        )

    def _prompt_to_show(self, request: GenerateRequest, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, ChatPrompt):
            return prompt
        if prompt.or_text and not self._renderer.templates:
            return TextPrompt(str(prompt.messages[0].content))
        if request.tool_choice.mode == "none":
            return msgspec.structs.replace(prompt, tools=[])
        return prompt

    def _sampling(self, request: GenerateRequest, prompt: Prompt) -> Sampling:
        """The request's sampling, filled in from the model's defaults."""
        defaults = self.defaults
        if not isinstance(prompt, ChatPrompt):
            # Evaluations send plain completions, and depend on the model's own distribution.
            defaults = defaults.without_penalties()
        if isinstance(prompt, InfillPrompt):
            markers = self.prompts.infill_encoder(prompt).ends
            ends = [token for token in markers if token < self._vocab_size]
            ends += defaults.end_token_ids or []
            defaults = msgspec.structs.replace(defaults, end_token_ids=ends)
        fallback = Sampling(temperature=request.fallback_temperature)
        sampling = request.sampling.over(defaults).over(fallback)
        if sampling.max_tokens == NO_LIMIT:
            sampling = msgspec.structs.replace(sampling, max_tokens=None)
        if sampling.seed == RANDOM_SEED:
            sampling = msgspec.structs.replace(sampling, seed=None)
        if request.tool_choice.mode == "required":  # There is no text, and a call must be whole.
            sampling = msgspec.structs.replace(sampling, stop=None)
        return sampling

    def _reply_options(
        self, request: GenerateRequest, prompt: Prompt, encoded: EncodedPrompt, begun: BegunReply
    ) -> ReplyOptions:
        tools = prompt.tools if isinstance(prompt, ChatPrompt) else []
        guided = needs_guide(request, tools, self._renderer.reply_format)
        thinking: Thinking = "never"
        if _begins_message(prompt):
            thinking = self._renderer.thinking_after(encoded.text or "")
        elif guided and begun.is_thinking:
            thinking = "open"
        constrained = request.constraint is not None
        return ReplyOptions(thinking, tools, request.tool_choice, guided, constrained)

    def _hidden_tokens(
        self, request: GenerateRequest, reply_format: ReplyFormat | None, options: ReplyOptions
    ) -> Collection[int]:
        """The special tokens that add no text: all but the markers that the parser needs."""
        skips = request.skip_special_tokens
        if not (self._skips_special_tokens if skips is None else skips):
            return ()
        markers = reply_format.markers(options) if reply_format else []
        if not markers:
            return self._tokenizer.special
        return self._tokenizer.special.keys() - set(map(self._tokenizer.token_id, markers))

    def _echo_text(self, encoded: EncodedPrompt) -> str:
        text = encoded.text
        if text is None:
            text = self._tokenizer.decode(encoded.tokens.tolist())
        return text.replace(QUOTE_MARK, "")


def _begins_message(prompt: Prompt) -> bool:
    """Whether the reply is a message of its own, and not the rest of the prompt's text."""
    return isinstance(prompt, ChatPrompt) and not prompt.continue_final_message


def _load_vision(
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
