"""The families of diffusion models. Each module that is named after one has a class `Family`."""

import importlib
from collections.abc import Mapping
from typing import Any

from inferry.backends.torch.diffusion.families.base import BaseFamily


def family_of(name: str, index: Mapping[str, Any]) -> BaseFamily:
    """`index` is the checkpoint's model_index.json."""
    family: BaseFamily = importlib.import_module(f"{__name__}.{name}").Family(index)
    return family
