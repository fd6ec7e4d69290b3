"""A vision model's own processor, from transformers."""

import inspect
import logging
from typing import Any

import torch
import transformers
from PIL.Image import Image

from inferry.backends import extras
from inferry.backends.base import Media
from inferry.backends.torch.loading import SAFE, check_shape, lacks_timm, loading
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InvalidRequestError, UnsupportedModelError

PER_TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")

log = logging.getLogger("inferry")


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


def load_processor(checkpoint: Checkpoint, config: Any) -> TorchProcessor | None:
    """The processor of a model that can see here. Any other model runs as its text model."""
    if "vision_config" not in checkpoint.config:
        return None
    try:
        _check_sight(checkpoint, config)
        return TorchProcessor(checkpoint)
    except UnsupportedModelError as error:
        log.warning("%s will take text only, because %s", checkpoint.source, error)
        return None


def _check_sight(checkpoint: Checkpoint, config: Any) -> None:
    with loading(checkpoint):
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None:
        raise UnsupportedModelError("transformers has no image-text model of its type")
    if "cross_attention_mask" in inspect.signature(model_class.forward).parameters:
        raise UnsupportedModelError("it attends to images apart from its text")
    if lacks_timm(config):
        raise extras.missing("vision", "its tower needs timm")
