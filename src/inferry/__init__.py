"""Inferry: a fast CPU inference engine and OpenAI-compatible server for open models.

The names in `__all__` are the public API. They load on first use, so that the command line and
the workers import only what they need.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from inferry.api.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from inferry import _native` asks here before it looks for a submodule.
        if name == "__all__" or name[:1].isupper():
            public = importlib.import_module("inferry.api.public")
            if name in (*public.__all__, "__all__"):
                return getattr(public, name)
        if name in ("batch", "ocr"):
            return importlib.import_module(f"inferry.{name}")
        raise AttributeError(f"module 'inferry' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return ["__version__", *__getattr__("__all__")]
