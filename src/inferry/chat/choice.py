"""Generating one choice: from each step's logits to the next tokens, and on to updates."""

import bisect
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from inferry.backends.base import Logits
from inferry.chat.loop_guard import CONSTRAINED, LoopGuard
from inferry.chat.parser import ReplyParser
from inferry.chat.reply import Reply, Utf8Decoder
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.events import Update
from inferry.core.generation import Alternative, TokenLogprob
from inferry.core.reports import Report
from inferry.core.requests import GenerateRequest
from inferry.core.sampling import Sampling
from inferry.engine.chooser import Chooser, Chosen
from inferry.engine.run import EncodedPrompt, Run
from inferry.engine.sampler import Sampler, likeliest, log_softmax, require_finite

if TYPE_CHECKING:
    from inferry.chat.guidance import Guide


@dataclass(frozen=True)
class PromptSettings:
    """What the choices of one prompt share."""

    request: GenerateRequest
    tokenizer: Tokenizer
    prompt: EncodedPrompt
    echo_text: str  # The prompt's text, if the request asks for it.
    sampling: Sampling  # With the model's defaults.
    seed: int
    max_tokens: int
    hidden_tokens: Collection[int]  # They add no text.
    strip_first_space: bool
    reply_format: ReplyFormat | None  # None for a plain completion.
    reply_options: ReplyOptions
    guide: "Guide | None"  # At the start of the grammar. Each choice takes a fork of it.
    executor: Executor  # Runs the guide, which may be too slow for the engine's thread.
    supports_rollback: bool  # Whether the backend can forget a wrong draft.


class ChoiceRun(Run):
    """One choice of a generation request, as the engine runs it.

    `index` counts the choices of all the request's prompts.
    """

    def __init__(self, settings: PromptSettings, index: int) -> None:
        super().__init__(settings.prompt, _prompt_logit_positions(settings))
        request = settings.request
        index_in_prompt = index % request.n
        self.counts_prompt = index_in_prompt == 0
        self.keeps_cache = request.cache_prompt
        self.disk_cache_seconds = request.disk_cache_seconds
        self._settings = settings
        self._index = index
        self._ends = frozenset(settings.sampling.ends)
        self._guide = settings.guide.fork() if settings.guide else None

        loop_guard = None
        if request.loop_guard:
            loop_guard = LoopGuard(CONSTRAINED if self._guide else None)
        parser = ReplyParser(settings.reply_format, settings.reply_options)
        stops = settings.sampling.stop or []
        self._reply = Reply(index, stops, parser, loop_guard, include_stop=request.include_stop)

        wants_drafts = settings.sampling.drafts is not False
        self._chooser = Chooser(
            self.sequence.tokens,
            Sampler(settings.sampling, settings.seed, index_in_prompt),
            self._guide,
            self._ends,
            settings.max_tokens,
            scores=request.logprobs is not None,
            forces=wants_drafts,
            drafts=wants_drafts and settings.supports_rollback,
        )
        if wants_drafts:
            self.sequence.guesser = self._chooser
        self._prompt_offsets = self._find_prompt_offsets() if request.prompt_logprobs else []

    def start(self) -> Iterator[Report]:
        request = self._settings.request
        if request.echo or request.prompt_logprobs:
            scored = []
            if request.prompt_logprobs:  # Nothing predicts the first token, so it has no logprob.
                token = self.sequence.tokens[0]
                spelled = self._settings.tokenizer.token_bytes(token)
                scored.append(TokenLogprob(token, spelled, None, [], 0))
            text = self._settings.echo_text
            yield Update(choice=self._index, prompt_text=text, prompt_logprobs=scored)
        if not self.sequence.logit_positions:
            self._reply.finish("length")
        elif self._guide and self._guide.complete:  # Only the empty reply fits.
            self._reply.finish("stop")
        yield from self._updates()

    def accept(self, positions: Sequence[int], logits: Logits) -> Iterator[Report]:
        require_finite(logits)
        # A row before the last token's scores the prompt. The rest choose the next tokens.
        prompt_rows = bisect.bisect_left(positions, len(self.sequence.tokens) - 1)
        if prompt_rows:
            yield self._score_prompt(positions[:prompt_rows], logits[:prompt_rows])
        if prompt_rows < len(logits):
            self._choose(logits[prompt_rows:])
        elif not self.sequence.logit_positions:  # The prompt is scored, and no reply is wanted.
            self._reply.finish("length")
        yield from self._updates()

    def resume(self) -> Iterator[Report]:
        pending = self.pending
        assert pending
        self.pending = None
        self._add(pending.result())
        yield from self._updates()

    def _choose(self, rows: Logits) -> None:
        """There is a row for the last token, and one for each drafted token that the step took."""
        draft = self.sequence.draft.tokens[: len(rows) - 1]
        if self._guide:
            self.pending = self._settings.executor.submit(self._chooser.choose, rows.copy(), draft)
        else:
            self._add(self._chooser.choose(rows, draft))

    def _add(self, chosen: Chosen) -> None:
        """Adds the chosen tokens, and then ends the reply or asks for the next step."""
        sequence = self.sequence
        reply = self._reply
        for index, (token, logprobs) in enumerate(chosen.tokens):
            scored = None if logprobs is None else self._score(logprobs, token, reply.length)
            if token in self._ends:
                reply.end(token, scored)
                return
            data = self._visible_bytes(token)
            sequence.append(token, drafted=index < chosen.drafted)
            reply.add(token, data, scored, hidden=self._hidden_text(token))
            if reply.finish_reason:
                return
        if chosen.failure:
            raise chosen.failure
        if self._guide and self._guide.complete:
            reply.finish("stop")
        elif self._generated >= self._settings.max_tokens:
            reply.finish("length")
        else:
            sequence.logit_positions.append(len(sequence.tokens) - 1)
            sequence.draft = chosen.draft

    @property
    def _generated(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    def _visible_bytes(self, token: int) -> bytes:
        """What the next token adds to the reply's text."""
        if token in self._settings.hidden_tokens:
            return b""
        data = self._settings.tokenizer.token_bytes(token)
        if self._settings.strip_first_space and self._generated == 0:
            return data.removeprefix(b" ")
        return data

    def _hidden_text(self, token: int) -> str:
        if token not in self._settings.hidden_tokens:
            return ""
        return self._settings.tokenizer.token_bytes(token).decode(errors="replace")

    def _updates(self) -> Iterator[Update]:
        self.done = self._reply.finish_reason is not None
        if update := self._reply.take():
            yield update

    def _score_prompt(self, positions: Sequence[int], rows: Logits) -> Update:
        scored = []
        for position, row in zip(positions, rows, strict=True):
            token = self.sequence.tokens[position + 1]
            scored.append(self._score(log_softmax(row), token, self._prompt_offsets[position + 1]))
        return Update(choice=self._index, prompt_logprobs=scored)

    def _score(self, logprobs: Logits, token: int, offset: int) -> TokenLogprob:
        spell = self._settings.tokenizer.token_bytes
        best = likeliest(logprobs, self._settings.request.logprobs or 0).tolist()
        top = [Alternative(other, spell(other), float(logprobs[other])) for other in best]
        return TokenLogprob(token, spell(token), float(logprobs[token]), top, offset)

    def _find_prompt_offsets(self) -> list[int]:
        """Where each of the prompt's tokens begins in its text."""
        decoder = Utf8Decoder()
        offsets = []
        for token in self.sequence.tokens:
            offsets.append(decoder.length)
            decoder.add(self._settings.tokenizer.token_bytes(token))
        if not self._settings.request.echo:
            return offsets
        # What the tokenizer put before the text (a BOS token, a space) is not echoed.
        added = max(0, decoder.length - len(self._settings.echo_text))
        return [max(0, offset - added) for offset in offsets]


def _prompt_logit_positions(settings: PromptSettings) -> range:
    """The positions in the prompt whose logits are needed. Each predicts the token after it."""
    last = len(settings.prompt.tokens) - 1
    start = 0 if settings.request.prompt_logprobs else last
    stop = last if settings.max_tokens == 0 else last + 1
    return range(start, stop)
