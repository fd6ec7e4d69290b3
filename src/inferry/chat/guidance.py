"""Token masks from grammars. Whatever is slow here runs outside the engine's thread."""

import copy
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

import llguidance
import numpy as np

from inferry.chat.parser import END_THINK, THINK, Thinking
from inferry.checkpoints.tokenizer import QUOTE_MARK, Tokenizer
from inferry.core.errors import InvalidRequestError
from inferry.engine.sampler import Mask

CACHED_GRAMMARS = 32
COMPILED_AT_ONCE = 4  # A compilation cannot be stopped, even when its client has left.


class _Tokens(NamedTuple):
    size: int
    grammar_end: int
    think: int
    end_think: int


def _refusal(matcher: llguidance.LLMatcher, param: str) -> InvalidRequestError:
    cause = matcher.get_error().strip().partition("\n")[0][:300]
    return InvalidRequestError(f"{param} cannot be enforced: {cause}", param=param)


class Guide:
    """One choice's place in a grammar. The grammar begins after any thinking."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        param: str,
        tokens: _Tokens,
        ends: Collection[int],
        thinking: Thinking,
    ) -> None:
        self._matcher, self._shared = matcher, False
        self._param, self._tokens, self._ends = param, tokens, list(ends)
        self._thinking = thinking
        self.complete = False  # Nothing more may follow.
        self.mask = self._grammar_mask()  # Even before thinking, so that a fault shows at once.
        if thinking == "open":
            self.mask = self._thinking_mask()
        elif thinking == "optional":
            self.mask[self._tokens.think] = True

    def fork(self) -> "Guide":
        twin = copy.copy(self)
        twin._shared = True
        return twin

    def advance(self, token: int) -> bool:
        """Takes a sampled token, finds the next mask, and returns whether the reply is complete."""
        if self._shared:
            self._matcher, self._shared = self._matcher.deep_copy(), False
        if self._thinking == "optional" and token == self._tokens.think:
            self._thinking, self.mask = "open", self._thinking_mask()
        elif self._thinking != "open" or token == self._tokens.end_think:
            if self._thinking != "open":
                self._matcher.consume_token(token)
            self._thinking, self.mask = "never", self._grammar_mask()
        return self.complete

    @property
    def forced(self) -> int | None:
        """The next token, if only one is allowed."""
        return int(self.mask.argmax()) if np.count_nonzero(self.mask) == 1 else None

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def allowed_prefix(self, tokens: list[int]) -> int:
        """How many of these may follow."""
        return self._matcher.validate_tokens(tokens) if self._thinking == "never" else len(tokens)

    def _thinking_mask(self) -> Mask:
        mask = np.ones(self._tokens.size, np.bool_)
        mask[self._ends] = False
        return mask

    def _grammar_mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._matcher, self._param)
        mask = np.unpackbits(bits, count=self._tokens.size, bitorder="little").view(np.bool_)
        mask[self._ends] = mask[self._tokens.grammar_end : self._tokens.grammar_end + 1] = False
        self.complete = not mask.any()
        mask[self._ends] = accepting = self._matcher.is_accepting()
        if self.complete and not accepting:
            raise InvalidRequestError(
                f"{self._param} cannot be enforced: it needs text that no allowed token spells",
                param=self._param,
            )
        return mask


def _unspellable(tokenizer: Tokenizer) -> str:
    """The tokenizer's definition, in which no text spells a token that a grammar names only by id.

    Otherwise text that a grammar forces, such as `<think>`, would become a token that it forbids.
    """
    definition = json.loads(tokenizer.definition())
    model, names = definition["model"], {}
    for entry in definition["added_tokens"]:
        if entry["special"] or re.fullmatch(r"<.*>", entry["content"]):
            names[entry["content"]] = entry["content"] = f"<{QUOTE_MARK}{entry['id']}>"
            entry["special"] = True
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): token for piece, token in model["vocab"].items()}
        model["unk_token"] = names.get(model.get("unk_token"), model.get("unk_token"))
        merges = model.get("merges", [])
        model["merges"] = [
            pair for pair in merges if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    return json.dumps(definition | {"post_processor": None})


class Guidance:
    """Compiles grammars for one vocabulary, and keeps the recent ones. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: list[int]) -> None:
        self._tokenizer = tokenizer
        # llguidance needs an end token. Guides hide it, since each request chooses its own.
        end = min([*ends[:1], tokenizer.size - 1])
        self._vocabulary = llguidance.LLTokenizer(
            _unspellable(tokenizer), n_vocab=max(vocab_size, tokenizer.size), eos_token=end
        )
        tags = (tokenizer.token_id(tag) or 0 for tag in (THINK, END_THINK))
        self._tokens = _Tokens(vocab_size, end, *tags)
        self._compiled: OrderedDict[str, llguidance.LLMatcher] = OrderedDict()
        self._lock = threading.Lock()
        self._compiling = threading.Semaphore(COMPILED_AT_ONCE)

    def special(self, text: str) -> int | None:
        """The token that a grammar must name by id to allow this text."""
        token = self._tokenizer.token_id(text)
        return token if token is not None and self._vocabulary.is_special_token(token) else None

    def guide(self, grammar: str, param: str, ends: Collection[int], thinking: Thinking) -> Guide:
        """Thinking needs a token for each of its tags."""
        if (matcher := self._recall(grammar)) is None:
            with self._compiling:
                matcher = self._recall(grammar) or self._compile(grammar, param)
        return Guide(matcher, param, self._tokens, ends, thinking)

    def _recall(self, grammar: str) -> llguidance.LLMatcher | None:
        with self._lock:
            if grammar not in self._compiled:
                return None
            self._compiled.move_to_end(grammar)
            return self._compiled[grammar].deep_copy()

    def _compile(self, grammar: str, param: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _refusal(matcher, param)
        with self._lock:
            self._compiled[grammar] = matcher.deep_copy()
            if len(self._compiled) > CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        return matcher
