"""A vision model's own processor, from transformers."""

from typing import Any

import torch
import transformers
from PIL.Image import Image

from inferry.backends.base import Media
from inferry.backends.torch.loading import SAFE, check_shape, loading
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import InvalidRequestError, UnsupportedModelError

BY_TOKEN = ("token_type_ids", "mm_token_type_ids")


class TorchProcessor:
    """It never sees a prompt's text, which is tokenized as on any backend."""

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
        for image in images:
            check_shape(image)
        try:  # An end token closes each image's part of the result.
            text = (placeholder + self._tokenizer.eos_token) * len(images)
            made: dict[str, Any] = dict(
                self._processor(
                    text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
                )
            )
        except ValueError as error:
            raise InvalidRequestError(
                f"the model's processor refuses an image: {error}", param="messages"
            ) from None
        ids, mark = (
            made.pop("input_ids")[0].tolist(),
            self._tokenizer.convert_tokens_to_ids(placeholder),
        )
        made.pop("attention_mask", None)
        expanded: list[int] = []
        sources: list[int] = []  # Each token's place among `ids`; a text's is the last.
        at = 0
        for token in tokens:
            end = ids.index(self._tokenizer.eos_token_id, at) if token == mark else at
            expanded += ids[at:end] if token == mark else [token]
            sources += range(at, end) if token == mark else [-1]
            at = end + (token == mark)
        made |= {name: made[name][:, sources] for name in BY_TOKEN if name in made}
        return expanded, Media(
            made, sum(each.nbytes for each in made.values() if torch.is_tensor(each))
        )
