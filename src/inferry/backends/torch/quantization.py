"""Quantized checkpoints, of which transformers would read an unknown kind as plain numbers."""

from typing import Any

from transformers.quantizers import AutoHfQuantizer

from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import quantization_of
from inferry.checkpoints.tensors import Tensors
from inferry.core.errors import UnsupportedModelError

# These become floats as they load. Kept packed, they would run on kernels fetched from the hub.
EXPANDED = ("fp8", "mxfp8", "mxfp4")
MODELOPT_CONFIG = "hf_quant_config.json"  # Its older checkpoints declare nothing in config.json.
NARROW_TYPES = ("F8", "F4", "I8", "U8")  # How the names of safetensors' narrow types begin.


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The quantization that a checkpoint declares, as the backend loads it. Floats have none."""
    method, settings = quantization_of(checkpoint)
    if method in EXPANDED:
        return settings | {"dequantize": True}
    if not method and MODELOPT_CONFIG in checkpoint.listing:
        return {"quant_method": "modelopt"}
    return settings


def check_method(checkpoint: Checkpoint) -> None:
    """Refuses a method that cannot run here. It reads no weights."""
    settings = settings_of(checkpoint)
    if not settings:
        return
    method = str(settings.get("quant_method"))
    problem = f"{checkpoint.source} has {method} quantization"
    if not AutoHfQuantizer.supports_quant_method({"quant_method": method} | _bit_flags(settings)):
        raise UnsupportedModelError(
            f"{problem}, which no backend runs; use the model's float weights, or a GGUF file"
        )
    try:
        quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # Each method raises its own kind, and names the package it lacks.
        cause = " ".join(str(error).split())[:300]
        raise UnsupportedModelError(
            f"{problem}, which transformers cannot run here: {cause}"
        ) from None


def _bit_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers knows bitsandbytes by these, and not by its name."""
    return {key: settings.get(key) for key in ("load_in_4bit", "load_in_8bit")}


def check_tensors(checkpoint: Checkpoint, tensors: Tensors) -> None:
    """Refuses weights that are quantized although the configuration does not say how."""
    if settings_of(checkpoint):
        return
    for name, tensor in tensors.stored.items():
        if name.endswith(".weight") and tensor.type.startswith(NARROW_TYPES):
            raise UnsupportedModelError(
                f"{name} of {checkpoint.source} is {tensor.type}, and its config.json names no "
                "quant_method"
            )


def stays_packed(checkpoint: Checkpoint) -> bool:
    """Whether the weights take as much memory as their files do."""
    settings = settings_of(checkpoint)
    return bool(settings) and not settings.get("dequantize")
