"""From any kind of prompt to token ids that fit the model."""

from typing import TYPE_CHECKING

import msgspec
import numpy as np

from inferry.chat.conversation import Conversation
from inferry.checkpoints.tokenizer import Tokenizer, details_of
from inferry.core import checks
from inferry.core.errors import ContextLengthError, InvalidRequestError
from inferry.core.limits import Limits
from inferry.core.requests import ChatPrompt, Prompt, TextPrompt, TokenizeRequest, TokenPrompt
from inferry.core.results import Tokenization
from inferry.engine.run import EncodedPrompt

if TYPE_CHECKING:
    from inferry.chat.vision import Pictures, Vision

# Tokenizing takes a second and 100 MB a megabyte, so a longer text is first counted in slices.
SLICE = 2**17
TOKENS_ADDED_BY_A_CUT = 8


class Prompts:
    def __init__(
        self,
        tokenizer: Tokenizer,
        conversation: Conversation,
        vision: "Vision | None",
        vocab_size: int,
        context: int,
        limits: Limits,
    ) -> None:
        self._tokenizer, self._conversation, self._vision = tokenizer, conversation, vision
        self._vocab_size, self._context, self._limits = vocab_size, context, limits

    def encode(self, prompt: Prompt, *, spare: int = 0) -> EncodedPrompt:
        """The prompt must leave `spare` positions of the context."""
        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        if isinstance(prompt, TokenPrompt):
            tokens, text = prompt.tokens, None
        else:
            text, add_special_tokens = self._text(prompt)
            self._refuse_huge(text, param)
            tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        tokens, pictures = self._expand(prompt, tokens)
        if not tokens:
            raise InvalidRequestError("the prompt is empty", param=param)
        if len(tokens) + spare > self._context:
            raise self._too_long(
                f"{len(tokens)} tokens{', with its images' * bool(pictures)}", param
            )
        self.check_tokens(param, tokens)
        return EncodedPrompt(
            np.array(tokens, np.int32), text, *(pictures() if pictures else ([], None))
        )

    def held_bytes(self, prompts: list[EncodedPrompt]) -> int:
        tiles = sum(len(each.tiles) for each in prompts) * (
            self._vision.tile_bytes if self._vision else 0
        )
        return tiles + sum(each.media.size for each in prompts if each.media)

    def _expand(self, prompt: Prompt, tokens: list[int]) -> "tuple[list[int], Pictures | None]":
        if self._vision and isinstance(prompt, ChatPrompt) and (images := prompt.images):
            return self._vision.expand(tokens, images)
        return tokens, None

    def check_tokens(self, param: str, tokens: list[int]) -> None:
        if (highest := max(tokens, default=0)) >= self._vocab_size:
            checks.refuse(
                param, f"token ids below {self._vocab_size}, the vocabulary's size", highest
            )

    def tokenize(self, request: TokenizeRequest) -> Tokenization:
        if isinstance(request.prompt, TokenPrompt):
            checks.refuse("prompt", "text or messages", request.prompt.tokens)
        text, add_special_tokens = self._text(request.prompt)
        self._limits.enforce("tokenize_characters", len(text), "prompt", "characters")
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, offsets=request.details
        )
        tokens, pictures = self._expand(request.prompt, encoding.ids)
        if not request.details:
            return Tokenization(tokens=tokens, context=self._context)
        if pictures:
            raise InvalidRequestError("details cannot be given for images", param="details")
        offsets = self._tokenizer.unquoted_offsets(text, encoding.offsets)
        return msgspec.structs.replace(details_of(encoding, self._context), offsets=offsets)

    def _text(self, prompt: TextPrompt | ChatPrompt) -> tuple[str, bool]:
        """The text, and whether the tokenizer adds special tokens: a template writes its own."""
        if isinstance(prompt, ChatPrompt):
            return self._conversation.render(prompt), False
        return prompt.text, prompt.add_special_tokens

    def _refuse_huge(self, text: str, param: str) -> None:
        count = 0
        for start in range(0, len(text) - SLICE, SLICE):
            encoding = self._tokenizer.encode(text[start : start + SLICE], add_special_tokens=False)
            count += len(encoding) - TOKENS_ADDED_BY_A_CUT
            if count > self._context:
                raise self._too_long(f"about {count * len(text) // (start + SLICE)} tokens", param)

    def _too_long(self, count: str, param: str) -> ContextLengthError:
        # Clients such as LangChain and LiteLLM recognize the error by OpenAI's words.
        return ContextLengthError(
            f"This model's maximum context length is {self._context} tokens, for the prompt and "
            f"the reply together, and the prompt has {count}",
            param=param,
        )
