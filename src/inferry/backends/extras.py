"""Whether the optional libraries are there, without the seconds that importing them takes."""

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
