"""From any kind of prompt to token ids that fit the model."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from inferry.chat.infill import InfillEncoder
from inferry.chat.renderer import ChatRenderer
from inferry.checkpoints import multimodal
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.infill import infill_syntax
from inferry.checkpoints.tokenizer import Tokenizer, details_of
from inferry.core import checks
from inferry.core.chat import ImageInput, Message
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
SLICE = 2**15
COUNTED_WHOLE = 2**17  # A text of this size is not sliced.
TOKENS_ADDED_BY_A_CUT = 8
LINE_START = re.compile(r"\S\n(?=[\w<])")
INFILL_REPLY_ROOM = 512  # The tokens that a trimmed prompt leaves free.
UNSEEN_IMAGE = "[An image is left out, since you cannot see images.]"


class PromptEncoder:
    """Turns one model's prompts into token ids, and refuses those that do not fit it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        renderer: ChatRenderer,
        vision: "Vision | None",
        vocab_size: int,
        context: int,
        limits: Limits,
        why_no_tower: str = "",
    ) -> None:
        self._why_no_tower = why_no_tower
        self._checkpoint = checkpoint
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
        elif isinstance(prompt, InfillPrompt):
            tokens = self._encode_infill(prompt, spare)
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

    def infill_encoder(self, prompt: InfillPrompt) -> InfillEncoder:
        """Refuses the prompt if the model has none."""
        if self._infill is None:
            raise InvalidRequestError(
                f"{self._checkpoint.source} cannot fill in the middle, because it has no tokens "
                "for that; use a code model such as Qwen2.5-Coder, or send only a prompt",
                param=prompt.param,
            )
        return self._infill

    @cached_property
    def _infill(self) -> InfillEncoder | None:
        syntax = infill_syntax(self._checkpoint)
        return InfillEncoder(self._tokenizer, syntax) if syntax else None

    def _encode_infill(self, prompt: InfillPrompt, spare: int) -> list[int]:
        encoder = self.infill_encoder(prompt)
        if prompt.trim:
            # The room does not depend on the request, so that one with no reply warms the cache.
            reply_room = min(INFILL_REPLY_ROOM, self._context // 4)
            return encoder.encode_within(prompt, self._context - reply_room)
        self._refuse_huge("".join(prompt.texts), spare, "prompt")
        return encoder.encode(prompt)

    def held_bytes(self, prompts: list[EncodedPrompt]) -> int:
        """The memory that these prompts' images take while their request runs."""
        tiles = [placed for prompt in prompts for placed in prompt.tiles]
        tile_bytes = self._vision.held_bytes(tiles) if self._vision else 0
        media_bytes = sum(prompt.media.size for prompt in prompts if prompt.media)
        return tile_bytes + media_bytes

    def check_tokens(self, param: str, tokens: list[int]) -> None:
        highest = max(tokens, default=0)
        if highest >= self._vocab_size:
            checks.refuse(
                param, f"token ids below {self._vocab_size}, the vocabulary's size", highest
            )

    def tokenize(self, request: TokenizeRequest) -> Tokenization | TokenCount:
        if not isinstance(request.prompt, TextPrompt | ChatPrompt):
            checks.refuse("prompt", "text or messages", request.prompt)
        text, add_special_tokens = self._text(request.prompt)
        if request.count_only:
            return TokenCount(self._count(request.prompt, text, add_special_tokens))
        self._limits.enforce("tokenize_characters", len(text), "prompt", "characters")
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, offsets=request.details
        )
        tokens, load_images = self._expand_images(request.prompt, encoding.ids)
        if not request.details:
            return Tokenization(tokens=tokens, context=self._context)
        if load_images:
            raise InvalidRequestError("details cannot be given for images", param="details")
        offsets = self._tokenizer.unquoted_offsets(text, encoding.offsets)
        return msgspec.structs.replace(details_of(encoding, self._context), offsets=offsets)

    def _count(self, prompt: Prompt, text: str, add_special_tokens: bool) -> int:
        count = 0
        for part in [text] if len(text) <= COUNTED_WHOLE else _slices(text):
            adds = add_special_tokens and count == 0
            count += len(self._tokenizer.encode(part, add_special_tokens=adds))
        placeholders = []
        if self._vision:
            placeholder = self._vision.placeholder
            token = self._tokenizer.token_id(placeholder)
            assert token is not None
            placeholders = [token] * text.count(placeholder)
        expanded, _ = self._expand_images(prompt, placeholders)
        return count + len(expanded) - len(placeholders)

    def _expand_images(
        self, prompt: Prompt, tokens: list[int]
    ) -> "tuple[list[int], LoadImages | None]":
        if self._vision and isinstance(prompt, ChatPrompt) and prompt.images:
            return self._vision.expand(tokens, prompt.images)
        return tokens, None

    def drops_images(self, prompt: Prompt) -> bool:
        """Whether a tool's result has an image, and the model cannot see.

        An agent sends that result again at every turn, so a refusal would end its session.
        """
        if self._vision or not isinstance(prompt, ChatPrompt):
            return False
        results = (message for message in prompt.messages if message.role == "tool")
        return any(isinstance(part, ImageInput) for result in results for part in result.parts)

    def _text(self, prompt: TextPrompt | ChatPrompt) -> tuple[str, bool]:
        """The text, and whether the tokenizer adds special tokens: a template writes its own."""
        if isinstance(prompt, ChatPrompt):
            if self.drops_images(prompt):
                messages = list(map(_without_result_images, prompt.messages))
                prompt = msgspec.structs.replace(prompt, messages=messages)
            if prompt.images and not self._vision:
                raise UnsupportedModelError(self._why_it_cannot_see, param="messages")
            return self._renderer.render(prompt), False
        return prompt.text, prompt.add_special_tokens

    @cached_property
    def _why_it_cannot_see(self) -> str:
        return multimodal.why_it_cannot_see(self._checkpoint, self._why_no_tower)

    def _refuse_huge(self, text: str, spare: int, param: str) -> None:
        """Refuses a text as soon as its first slices alone overflow the context."""
        if len(text) <= COUNTED_WHOLE and len(text.encode()) <= COUNTED_WHOLE:
            return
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


def _without_result_images(message: Message) -> Message:
    if message.role != "tool":
        return message
    parts = [part if isinstance(part, str) else UNSEEN_IMAGE for part in message.parts]
    return msgspec.structs.replace(message, content=parts)


def _slices(text: str) -> Iterator[str]:
    """The text in parts. Where it can, each ends before a line's first word, as a token would."""
    start = 0
    while start < len(text):
        line_start = LINE_START.search(text, start + SLICE // 2, start + SLICE)
        end = line_start.end() if line_start else start + SLICE
        yield text[start:end]
        start = end
