"""A vision model's own processor, from transformers."""

from typing import Any

import torch
import transformers
from PIL.Image import Image

from inferry.backends.base import Media
from inferry.backends.torch.loading import SAFE, check_shape, loading
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InvalidRequestError, UnsupportedModelError

PER_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids")


class TorchProcessor:
    """Turns images into a vision model's inputs, and into the tokens that stand for them.

    It never sees a prompt's text, which is tokenized as on any backend.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        with loading(checkpoint):
            self._processor = transformers.AutoProcessor.from_pretrained(checkpoint.folder, **SAFE)
        tokenizer = getattr(self._processor, "tokenizer", None)
        if tokenizer is None or tokenizer.eos_token is None:
            raise UnsupportedModelError(
                f"{checkpoint.source} has no processor for text with images"
            )
        self._tokenizer = tokenizer
        named = (getattr(self._processor, name, None) for name in ("image_token", "boi_token"))
        self.placeholders = [str(each) for each in named if each]

    def expand(
        self, tokens: list[int], placeholder: str, images: list[Image]
    ) -> tuple[list[int], Media]:
        """The tokens with each placeholder replaced by its image's, and the other inputs."""
        for image in images:
            check_shape(image)
        try:  # An end token closes each image's part of the result.
            text = (placeholder + self._tokenizer.eos_token) * len(images)
            inputs: dict[str, Any] = dict(
                self._processor(
                    text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
                )
            )
        except ValueError as error:
            raise InvalidRequestError(
                f"the model's processor refuses an image: {error}", param="messages"
            ) from None
        image_tokens = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        placeholder_id = self._tokenizer.convert_tokens_to_ids(placeholder)

        expanded: list[int] = []
        origins: list[int] = []  # Each token's index in `image_tokens`.
        start = 0
        for token in tokens:
            if token == placeholder_id:
                end = image_tokens.index(self._tokenizer.eos_token_id, start)
                expanded += image_tokens[start:end]
                origins += range(start, end)
                start = end + 1
            else:
                expanded.append(token)
                origins.append(-1)  # The closing end token, which has the type of text.
        for name in PER_TOKEN_INPUTS:
            if name in inputs:
                inputs[name] = inputs[name][:, origins]
        size = sum(value.nbytes for value in inputs.values() if torch.is_tensor(value))
        return expanded, Media(inputs, size)
