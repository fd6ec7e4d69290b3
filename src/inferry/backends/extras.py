"""Whether the optional libraries are there, without the seconds that importing them takes."""

import ctypes
import sys
from importlib.util import find_spec

from inferry.core.errors import UnsupportedModelError

MODULES = {
    "torch": ("torch", "transformers"),
    "image": ("torch", "transformers", "diffusers", "accelerate"),
    "vision": ("torch", "transformers", "torchvision", "timm"),
    "ray": ("ray",),
}


def installed(extra: str) -> bool:
    return all(map(find_spec, MODULES[extra]))


def missing(extra: str, why: str) -> UnsupportedModelError:
    """The error that says which extra to install, and how."""
    return UnsupportedModelError(
        f"{why}; install the {extra} extra: pip install 'inferry[{extra}]'"
    )


def has_cuda() -> bool:
    """Whether PyTorch is installed and can use a CUDA GPU. With no driver, it is not even asked."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    if not installed("torch"):
        return False
    from inferry.backends.torch.device import usable_device

    return bool(usable_device("auto").type == "cuda")
