"""Loading through transformers: local safetensors only, and never a checkpoint's own code."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from PIL.Image import Image

from inferry.backends import extras
from inferry.backends.torch import quantization
from inferry.backends.torch.device import computing
from inferry.checkpoints import multimodal
from inferry.checkpoints.folder import Checkpoint
from inferry.core.errors import (
    CheckpointError,
    InferryError,
    InvalidRequestError,
    MemoryBudgetError,
    UnsupportedModelError,
)

MAX_ASPECT_RATIO = 200  # Resizing a narrower picture could take gigabytes.
SAFE = {"local_files_only": True, "trust_remote_code": False}
DECODER_NAMES = {f"^{re.escape(old)}": new for old, new in multimodal.PREFIXES.items()}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns whatever transformers raises into an error that names the model."""
    try:
        yield
    except InferryError:
        raise
    except MemoryError as error:
        if "cuda" not in str(error):
            raise
        raise MemoryBudgetError(
            f"{error} as it loaded {checkpoint.source}; unload another model, or use --device cpu"
        ) from None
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
    """It also refuses what transformers would load wrongly, as far as the small files tell."""
    quantization.check_method(checkpoint)
    with loading(checkpoint):
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **SAFE)
    if settings := quantization.settings_of(checkpoint):
        config.quantization_config = settings
    return config


def lacks_timm(config: Any) -> bool:
    """Whether transformers would build the model's vision tower with timm, which is not here."""
    tower = getattr(config, "vision_config", None)
    return hasattr(tower, "architecture") and not extras.installed("vision")


def load_decoder(
    checkpoint: Checkpoint, sees: bool, dtype: torch.dtype, device: torch.device
) -> Any:
    """A model that generates text. One that need not see has no tower, if transformers allows."""
    config = read_config(checkpoint)
    if lacks_timm(config):
        text = config.get_text_config(decoder=True)
        if settings := quantization.settings_of(checkpoint):
            text.quantization_config = settings
        return load_model(
            checkpoint, "AutoModelForCausalLM", text, dtype, device, key_mapping=DECODER_NAMES
        )
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    needs_tower = sees or (is_multimodal and not is_causal)
    auto_class = "AutoModelForImageTextToText" if needs_tower else "AutoModelForCausalLM"
    return load_model(checkpoint, auto_class, config, dtype, device)


def load_model(
    checkpoint: Checkpoint,
    auto_class: str,
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    **more: Any,
) -> Any:
    """transformers would fill a missing tensor with random numbers; we refuse the checkpoint."""
    with loading(checkpoint), computing(device), torch.inference_mode(False):
        model, report = getattr(transformers, auto_class).from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            device_map={"": device},  # A GPU's weights are never all in the host's memory.
            use_safetensors=True,
            output_loading_info=True,
            **SAFE,
            **more,
        )
        missing = sorted(report["missing_keys"])
        if auto_class == "AutoModel":  # A bare encoder's pooler is never run.
            missing = [name for name in missing if "pooler" not in name]
        if missing:
            raise CheckpointError(f"{checkpoint.source} lacks the tensor {missing[0]}")
        return model.eval()


def load_image_processor(checkpoint: Checkpoint) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with loading(checkpoint):
        return AutoImageProcessor.from_pretrained(checkpoint.folder, backend="pil", **SAFE)


def check_shape(image: Image) -> None:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise InvalidRequestError(f"an image of {image.width}×{image.height} is too narrow")
