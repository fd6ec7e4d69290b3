"""From any kind of prompt to token ids that fit the model."""

from typing import TYPE_CHECKING

import msgspec
import numpy as np

from inferry.chat.renderer import ChatRenderer
from inferry.checkpoints.tokenizer import Tokenizer, details_of
from inferry.core import checks
from inferry.core.errors import ContextLengthError, InvalidRequestError, UnsupportedModelError
from inferry.core.limits import Limits
from inferry.core.requests import (
    ChatPrompt,
    InfillPrompt,
    Prompt,
    TextPrompt,
    TokenizeRequest,
    TokenPrompt,
)
from inferry.core.results import TokenCount, Tokenization
from inferry.engine.run import EncodedPrompt

if TYPE_CHECKING:
    from inferry.chat.vision import LoadImages, Vision

# Tokenizing takes a second and 100 MB a megabyte, so a longer text is first counted in slices.
SLICE = 2**17
TOKENS_ADDED_BY_A_CUT = 8


class PromptEncoder:
    """Turns one model's prompts into token ids, and refuses those that do not fit it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        renderer: ChatRenderer,
        vision: "Vision | None",
        vocab_size: int,
        context: int,
        limits: Limits,
    ) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._vision = vision
        self._vocab_size = vocab_size
        self._context = context
        self._limits = limits

    def encode(self, prompt: Prompt, *, spare: int = 0) -> EncodedPrompt:
        """Encodes a prompt, which must leave `spare` positions of the context free."""
        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        text = None
        if isinstance(prompt, TokenPrompt):
            tokens = prompt.tokens
        else:
            text, add_special_tokens = self._text(prompt)
            self._refuse_huge(text, spare, param)
            tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        tokens, load_images = self._expand_images(prompt, tokens)
        if not tokens:
            raise InvalidRequestError("the prompt is empty", param=param)
        if len(tokens) + spare > self._context:
            remark = ", with its images" if load_images else ""
            raise self._too_long(len(tokens), spare, param, remark)
        self.check_tokens(param, tokens)
        tiles, media = load_images() if load_images else ([], None)
        return EncodedPrompt(np.array(tokens, np.int32), text, tiles, media)

    def held_bytes(self, prompts: list[EncodedPrompt]) -> int:
        """The memory that these prompts' images take while their request runs."""
        tile_bytes = self._vision.tile_bytes if self._vision else 0
        tile_count = sum(len(prompt.tiles) for prompt in prompts)
        media_bytes = sum(prompt.media.size for prompt in prompts if prompt.media)
        return tile_count * tile_bytes + media_bytes

    def check_tokens(self, param: str, tokens: list[int]) -> None:
        highest = max(tokens, default=0)
        if highest >= self._vocab_size:
            checks.refuse(
                param, f"token ids below {self._vocab_size}, the vocabulary's size", highest
            )

    def tokenize(self, request: TokenizeRequest) -> Tokenization | TokenCount:
        if isinstance(request.prompt, TokenPrompt):
            checks.refuse("prompt", "text or messages", request.prompt.tokens)
        text, add_special_tokens = self._text(request.prompt)
        self._limits.enforce("tokenize_characters", len(text), "prompt", "characters")
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, offsets=request.details
        )
        tokens, load_images = self._expand_images(request.prompt, encoding.ids)
        if request.count_only:
            return TokenCount(len(tokens))
        if not request.details:
            return Tokenization(tokens=tokens, context=self._context)
        if load_images:
            raise InvalidRequestError("details cannot be given for images", param="details")
        offsets = self._tokenizer.unquoted_offsets(text, encoding.offsets)
        return msgspec.structs.replace(details_of(encoding, self._context), offsets=offsets)

    def _expand_images(
        self, prompt: Prompt, tokens: list[int]
    ) -> "tuple[list[int], LoadImages | None]":
        if self._vision and isinstance(prompt, ChatPrompt) and prompt.images:
            return self._vision.expand(tokens, prompt.images)
        return tokens, None

    def _text(self, prompt: TextPrompt | ChatPrompt | InfillPrompt) -> tuple[str, bool]:
        """The text, and whether the tokenizer adds special tokens: a template writes its own."""
        if isinstance(prompt, ChatPrompt):
            return self._renderer.render(prompt), False
        if isinstance(prompt, InfillPrompt):
            raise UnsupportedModelError("the model cannot fill in the middle", param=prompt.param)
        return prompt.text, prompt.add_special_tokens

    def _refuse_huge(self, text: str, spare: int, param: str) -> None:
        """Refuses a text as soon as its first slices alone overflow the context."""
        count = 0
        for start in range(0, len(text) - SLICE, SLICE):
            encoding = self._tokenizer.encode(text[start : start + SLICE], add_special_tokens=False)
            count += len(encoding) - TOKENS_ADDED_BY_A_CUT
            if count > self._context:
                estimate = count * len(text) // (start + SLICE)
                raise self._too_long(estimate, spare, param, ", by estimate")

    def _too_long(self, count: int, spare: int, param: str, remark: str = "") -> ContextLengthError:
        # Clients such as LangChain and LiteLLM recognize the error by OpenAI's words.
        return ContextLengthError(
            f"This model's maximum context length is {self._context} tokens, for the prompt and "
            f"the reply together, and the prompt has {count} tokens{remark}",
            param=param,
            prompt_tokens=count,
            max_prompt_tokens=self._context - spare,
        )
