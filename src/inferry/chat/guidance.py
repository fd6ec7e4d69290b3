"""Token masks from grammars. Whatever is slow here runs outside the engine's thread."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

import llguidance
import numpy as np

from inferry.chat.reply_formats.base import Thinking
from inferry.checkpoints.tokenizer import Tokenizer
from inferry.core.errors import InvalidRequestError
from inferry.engine.sampler import Mask
from inferry.system import memory
from inferry.system.turns import Turns

CACHED_GRAMMARS = 32
COMPILED_AT_ONCE = 4  # A compilation cannot be stopped, even when its client has left.
# Classes of tokens whose masks are worked out in advance: the short text in a JSON string, and all
# of it. Each takes 20 MB for Gemma's vocabulary, so these are two of llguidance's usual four.
SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']


class _GuideTokens(NamedTuple):
    """What a guide must know of the vocabulary."""

    vocab_size: int
    grammar_end: int  # What llguidance takes for the end token.
    ends: list[int]  # The request's own end tokens.
    thinking_start: int | None
    thinking_end: int | None


def _refusal(matcher: llguidance.LLMatcher, param: str) -> InvalidRequestError:
    cause = matcher.get_error().strip().partition("\n")[0][:300]
    if "symbols.len()" in cause:  # llguidance numbers them with 16 bits, and asserts that they fit.
        cause = "the grammar has too many rules and distinct strings"
    return InvalidRequestError(f"{param} cannot be enforced: {cause}", param=param)


class Guide:
    """One choice's place in a grammar: the engine's `TokenGuide`, on llguidance.

    The grammar begins after any thinking. While the model thinks, only end tokens are barred.
    """

    def __init__(
        self, matcher: llguidance.LLMatcher, param: str, tokens: _GuideTokens, thinking: Thinking
    ) -> None:
        self._matcher = matcher
        self._matcher_is_shared = False
        self._param = param
        self._tokens = tokens
        self._thinking = thinking  # It becomes "never" once the grammar has begun.
        self.complete = False  # Nothing more may follow.
        self.mask = self._grammar_mask()  # Even before thinking, so that a fault shows at once.
        if thinking == "open":
            self.mask = self._thinking_mask()
        elif thinking == "optional":
            self.mask[tokens.thinking_start] = True

    def fork(self) -> "Guide":
        """A guide at the same place. The two share a matcher, which each copies to advance."""
        self._matcher_is_shared = True
        return copy.copy(self)

    def resume(self, tokens: list[int]) -> bool:
        """Goes past tokens that the reply begins with. If they do not fit, it stays where it is."""
        matcher = self._matcher.deep_copy()
        if not matcher.consume_tokens(tokens):
            return False
        self._matcher = matcher
        self._follow_grammar()
        return True

    def advance(self, token: int) -> bool:
        """Takes a sampled token, finds the next mask, and returns whether the reply is complete."""
        if self._matcher_is_shared:
            self._matcher = self._matcher.deep_copy()
            self._matcher_is_shared = False
        if self._thinking == "optional" and token == self._tokens.thinking_start:
            self._thinking = "open"
            self.mask = self._thinking_mask()
        elif self._thinking != "open":
            self._matcher.consume_token(token)
            self._follow_grammar()
        elif token == self._tokens.thinking_end:
            self._follow_grammar()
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

    def _follow_grammar(self) -> None:
        self._thinking = "never"
        self.mask = self._grammar_mask()

    def _thinking_mask(self) -> Mask:
        mask = np.ones(self._tokens.vocab_size, np.bool_)
        mask[self._tokens.ends] = False
        return mask

    def _grammar_mask(self) -> Mask:
        """The tokens that the grammar allows next. It also sets `complete`."""
        tokens = self._tokens
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._matcher, self._param)
        mask = np.unpackbits(bits, count=tokens.vocab_size, bitorder="little").view(np.bool_)
        if tokens.grammar_end < tokens.vocab_size:
            mask[tokens.grammar_end] = False
        mask[tokens.ends] = False
        self.complete = not mask.any()
        may_end = self._matcher.is_accepting()
        if self.complete and not may_end:
            raise InvalidRequestError(
                f"{self._param} cannot be enforced: it needs text that no allowed token spells",
                param=self._param,
            )
        mask[tokens.ends] = may_end
        return mask


class GrammarCompiler:
    """Compiles grammars for one vocabulary, and keeps the recent ones. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # llguidance needs an end token. Guides hide it, since each request chooses its own.
        last_token = tokenizer.size - 1
        self._grammar_end = min(ends[0], last_token) if ends else last_token
        vocabulary = _GrammarVocabulary(
            tokenizer, max(vocab_size, tokenizer.size), self._grammar_end
        )
        self._spell = vocabulary
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self._vocabulary = llguidance.LLTokenizer(wrapper, slices=SLICES)
        vocabulary.tokens.clear()  # llguidance has copied them.
        memory.trim_heap()
        self._compiled: OrderedDict[str, llguidance.LLMatcher] = OrderedDict()
        self._lock = threading.Lock()
        self._compiling = Turns(COMPILED_AT_ONCE)

    def special_token(self, text: str) -> int | None:
        """The token that a grammar must name by id to allow this text."""
        token = self._tokenizer.token_id(text)
        return token if token is not None and self._vocabulary.is_special_token(token) else None

    def spell(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, with no marker among them."""
        return self._spell(text.encode())

    def guide(
        self,
        grammar: str,
        param: str,
        ends: Collection[int],
        thinking: Thinking,
        thinking_tokens: tuple[str, str] | None,
    ) -> Guide:
        """A guide at the start of the grammar. Its errors name `param`.

        With no `thinking_tokens`, the grammar holds from the first token on.
        """
        matcher = self._cached(grammar)
        if matcher is None:
            with self._compiling.take(len(grammar)):
                # Another thread may have compiled it during the wait.
                matcher = self._cached(grammar) or self._compile(grammar, param)
        start = end = None
        if thinking_tokens:
            start, end = map(self._tokenizer.token_id, thinking_tokens)
        if start is None or end is None:
            thinking = "never"
        tokens = _GuideTokens(self._vocab_size, self._grammar_end, list(ends), start, end)
        return Guide(matcher, param, tokens, thinking)

    def _cached(self, grammar: str) -> llguidance.LLMatcher | None:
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


class _GrammarVocabulary:
    """A tokenizer, in the shape that llguidance asks for. No text spells one of its markers.

    Given a tokenizer.json instead, llguidance would keep a whole tokenizer of its own.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_token: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_token
        self.special_token_ids = sorted(tokenizer.markers)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self._byte_tokens = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in tokenizer.markers
        }

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that a grammar forces. They must spell exactly that text."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode_continuation(data.decode())
        spelled = b"".join(map(tokenizer.token_bytes, tokens))
        if spelled == data and tokenizer.markers.isdisjoint(tokens):
            return tokens
        # A normalizer has changed the text, or merges have made a marker of it.
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]
