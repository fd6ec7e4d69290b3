"""Finds the reader for a checkpoint's weights."""

from typing import Any

from inferry.checkpoints import bitnet, fp8, mlx, mxfp4
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.safetensors_files import list_tensors
from inferry.checkpoints.tensors import Tensors

# By method: what joins each quantized layer's several tensors into one.
JOINERS = {
    "bitnet": bitnet.join_layers,
    "fp8": fp8.join_layers,
    "mlx": mlx.join_layers,
    "mxfp4": mxfp4.join_layers,
}


def quantization_of(checkpoint: Checkpoint) -> tuple[str | None, dict[str, Any]]:
    """The method that config.json declares, with its settings."""
    config = checkpoint.config
    candidates = [config.get("quantization"), config.get("quantization_config")]
    if isinstance(config.get("text_config"), dict):  # A multimodal model may declare it only there.
        candidates.append(config["text_config"].get("quantization_config"))
    for settings in candidates:
        if isinstance(settings, dict):
            return str(settings.get("quant_method", "mlx")), settings
    return None, {}


def unsupported_quantization(checkpoint: Checkpoint) -> str | None:
    method, settings = quantization_of(checkpoint)
    if method == "bitnet":
        return bitnet.unsupported_feature(settings)
    if method == "mlx":
        return mlx.unsupported_feature(settings)
    return f"{method} quantization" if method and method not in JOINERS else None


def needs_native(checkpoint: Checkpoint) -> bool:
    """Whether only the native backend reads its weights."""
    return isinstance(checkpoint, GgufCheckpoint) or quantization_of(checkpoint)[0] == "mlx"


def open_tensors(checkpoint: Checkpoint) -> Tensors:
    """The weights, under the names that the files give them."""
    if isinstance(checkpoint, GgufCheckpoint):
        return Tensors(checkpoint.source, checkpoint.tensors)
    tensors = list_tensors(checkpoint.weight_paths())
    method, settings = quantization_of(checkpoint)
    if method in JOINERS and not unsupported_quantization(checkpoint):
        tensors = JOINERS[method](tensors, settings)
    return Tensors(checkpoint.source, tensors)
