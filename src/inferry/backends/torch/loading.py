"""Loading through transformers: local safetensors only, and never a checkpoint's own code."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from PIL.Image import Image

from inferry.backends import extras
from inferry.backends.torch.device import computing
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import (
    CheckpointError,
    InferryError,
    InvalidRequestError,
    UnsupportedModelError,
)

MAX_ASPECT_RATIO = 200  # Resizing a narrower picture could take gigabytes.
SAFE = {"local_files_only": True, "trust_remote_code": False}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns whatever transformers raises into an error that names the model."""
    try:
        yield
    except (InferryError, MemoryError):
        raise
    except Exception as error:  # transformers raises all kinds.
        cause = " ".join(str(error).split())[:300]
        if any(name in cause.lower() for name in ("timm", "torchvision")):
            raise extras.missing(
                "vision", f"{checkpoint.source} needs timm or torchvision"
            ) from None
        raise UnsupportedModelError(
            f"transformers cannot load {checkpoint.source}: {cause}"
        ) from None


def read_config(checkpoint: Checkpoint) -> Any:
    with loading(checkpoint):
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, **SAFE)


def load_model(
    checkpoint: Checkpoint, auto_class: str, dtype: torch.dtype, device: torch.device
) -> Any:
    """transformers would fill a missing tensor with random numbers; we refuse the checkpoint."""
    with loading(checkpoint), computing(device), torch.inference_mode(False):
        model, report = getattr(transformers, auto_class).from_pretrained(
            checkpoint.folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **SAFE
        )
        missing = sorted(report["missing_keys"])
        if auto_class == "AutoModel":  # A bare encoder's pooler is never run.
            missing = [name for name in missing if "pooler" not in name]
        if missing:
            raise CheckpointError(f"{checkpoint.source} lacks the tensor {missing[0]}")
        return model.to(device).eval()


def load_image_processor(checkpoint: Checkpoint) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with loading(checkpoint):
        return AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", **SAFE)


def check_shape(image: Image) -> None:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise InvalidRequestError(f"an image of {image.width}×{image.height} is too narrow")
