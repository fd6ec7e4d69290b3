"""Devices, float types and their memory."""

import contextlib
import gc
import logging
import os
from collections.abc import Iterator

import torch

from inferry.core.errors import InvalidRequestError

LIBRARY_BYTES = 400 * 2**20  # PyTorch and transformers, once imported.
NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")

log = logging.getLogger("inferry")


def usable_device(name: str) -> torch.device:
    """The device of this name. "auto" is the first kind below that the machine has."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    device = torch.device(name)
    if (device.index or 0) >= counts[device.type]:
        raise InvalidRequestError(f"PyTorch finds no device {name} on this machine", param="device")
    return device


def configure(device: torch.device) -> None:
    """Sets the process up to compute on this device."""
    if device.type != "cuda":
        return
    # cuDNN would round a float32 convolution's inputs to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    # Its attention makes a new plan for each length, and each decoded token has a new length.
    torch.backends.cuda.enable_cudnn_sdp(False)


def float_type(quant: str | None, default: torch.dtype) -> torch.dtype:
    if quant not in (None, "f16", "f32"):
        raise InvalidRequestError(
            f"the torch backend runs this model as f16 or f32, not as {quant}", param="quant"
        )
    return {"f16": torch.float16, "f32": torch.float32, None: default}[quant]


def release(device: torch.device) -> None:
    """Gives the device back the memory that no tensor uses."""
    gc.collect()
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


@contextlib.contextmanager
def computing(device: torch.device) -> Iterator[None]:
    """Running out of memory, on any device, becomes a MemoryError."""
    try:
        with torch.inference_mode():
            yield
    except RuntimeError as error:
        says_so = any(phrase in str(error) for phrase in OUT_OF_MEMORY)
        if not (isinstance(error, torch.OutOfMemoryError) or says_so):
            _exit_if_lost(device)
            raise
        error.__traceback__ = None  # Its frames hold the tensors.
        release(device)
        raise MemoryError(f"the device {device} ran out of memory") from None


def _exit_if_lost(device: torch.device) -> None:
    """After a fault in a kernel, CUDA fails every call. Only a new worker can use it again."""
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        log.error("the device %s is lost: %s", device, str(error).partition("\n")[0])
        os._exit(1)
