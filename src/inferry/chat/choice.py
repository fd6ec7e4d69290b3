"""Generating one choice."""

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from inferry.backends.base import Logits
from inferry.chat.loop_guard import CONSTRAINED, LoopGuard
from inferry.chat.parser import ReplyParser
from inferry.chat.reply import Characters, Reply
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.events import Update
from inferry.core.reports import Report
from inferry.core.requests import GenerateRequest
from inferry.core.results import Alternative, TokenLogprob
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
    prompt_text: str  # With `echo`.
    sampling: Sampling  # With the model's defaults.
    seed: int
    max_tokens: int
    hidden: Collection[int]  # Tokens that add no text.
    strip_first_space: bool
    parser: Callable[[], ReplyParser]
    guide: "Guide | None"
    executor: Executor
    supports_rollback: bool  # Whether the backend can forget a wrong draft.


class ChoiceRun(Run):
    def __init__(self, brief: PromptSettings, index: int) -> None:
        request, length = brief.request, len(brief.prompt.tokens)
        first = 0 if request.prompt_logprobs else length - 1
        super().__init__(brief.prompt, range(first, length - (brief.max_tokens == 0)))
        self.counts_prompt = index % request.n == 0
        self.keeps_cache = request.cache_prompt
        self._brief, self._index = brief, index
        self._ends = frozenset(brief.sampling.ends)
        guard = LoopGuard(CONSTRAINED if brief.guide else None) if request.loop_guard else None
        self._reply = Reply(index, brief.sampling.stop or [], brief.parser(), guard)
        self._guide = brief.guide and brief.guide.fork()
        self._chooser = Chooser(
            self.sequence.tokens,
            Sampler(brief.sampling, brief.seed, index % request.n),
            self._guide,
            self._ends,
            brief.max_tokens,
            scores=request.logprobs is not None,
            forces=brief.sampling.drafts is not False,
            drafts=brief.sampling.drafts is not False and brief.supports_rollback,
        )
        self._offsets = self._prompt_offsets() if request.prompt_logprobs else []

    def start(self) -> Iterator[Report]:
        brief = self._brief
        if brief.request.echo or brief.request.prompt_logprobs:
            token = self.sequence.tokens[0]
            first = TokenLogprob(token, brief.tokenizer.token_bytes(token), None, [], 0)
            scored = [first] if brief.request.prompt_logprobs else []
            yield Update(choice=self._index, prompt_text=brief.prompt_text, prompt_logprobs=scored)
        if not self.sequence.logit_positions:
            self._reply.finish("length")
        elif self._guide and self._guide.complete:  # Only the empty reply fits.
            self._reply.finish("stop")
        yield from self._updates()

    def accept(self, positions: Sequence[int], logits: Logits) -> Iterator[Report]:
        require_finite(logits)
        tokens, draft = self.sequence.tokens, self.sequence.draft.tokens
        prompted = bisect.bisect_left(positions, len(tokens) - 1)
        if prompted:
            scored = [
                self._score(log_softmax(row), tokens[position + 1], self._offsets[position + 1])
                for position, row in zip(positions[:prompted], logits, strict=False)
            ]
            yield Update(choice=self._index, prompt_logprobs=scored)
        rows, draft = logits[prompted:], draft[: len(logits) - prompted - 1]
        if not len(rows):
            if not self.sequence.logit_positions:
                self._reply.finish("length")
        elif self._guide:
            self.pending = self._brief.executor.submit(self._chooser.choose, rows.copy(), draft)
        else:
            self._add(self._chooser.choose(rows, draft))
        yield from self._updates()

    def resume(self) -> Iterator[Report]:
        pending, self.pending = self.pending, None
        assert pending
        self._add(pending.result())
        yield from self._updates()

    def _add(self, chosen: Chosen) -> None:
        brief, reply, tokens = self._brief, self._reply, self.sequence.tokens
        for index, (token, logprobs) in enumerate(chosen.tokens):
            scored = None if logprobs is None else self._score(logprobs, token, reply.length)
            if token in self._ends:
                reply.end(token, scored)
                return
            data = b"" if token in brief.hidden else brief.tokenizer.token_bytes(token)
            if brief.strip_first_space and len(tokens) == self.sequence.prompt_length:
                data = data.removeprefix(b" ")
            self.sequence.append(token, drafted=index < chosen.drafted)
            reply.add(token, data, scored)
            if reply.finish_reason:
                return
        if chosen.failure:
            raise chosen.failure
        if self._guide and self._guide.complete:
            reply.finish("stop")
        elif len(tokens) - self.sequence.prompt_length < brief.max_tokens:
            self.sequence.logit_positions.append(len(tokens) - 1)
            self.sequence.draft = chosen.draft
        else:
            reply.finish("length")

    def _updates(self) -> Iterator[Update]:
        self.done = self._reply.finish_reason is not None
        if update := self._reply.take():
            yield update

    def _score(self, logprobs: Logits, token: int, offset: int) -> TokenLogprob:
        spell = self._brief.tokenizer.token_bytes
        best = likeliest(logprobs, self._brief.request.logprobs or 0).tolist()
        top = [Alternative(other, spell(other), float(logprobs[other])) for other in best]
        return TokenLogprob(token, spell(token), float(logprobs[token]), top, offset)

    def _prompt_offsets(self) -> list[int]:
        characters, offsets = Characters(), []
        for token in self.sequence.tokens:
            offsets.append(characters.length)
            characters.add(self._brief.tokenizer.token_bytes(token))
        # What the tokenizer put before the text (a BOS token, a space) is not echoed.
        added = characters.length - len(self._brief.prompt_text) if self._brief.request.echo else 0
        return [max(0, offset - max(0, added)) for offset in offsets]
