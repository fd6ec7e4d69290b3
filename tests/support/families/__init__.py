"""Twins that go through every test of a family: logits, GGUF, the cache and llama.cpp.

Each file of this folder has a dictionary `TWINS`, and is found by being here.
"""

import importlib
import pkgutil

FAMILIES = {}
for _module in pkgutil.iter_modules(__path__):
    FAMILIES |= getattr(importlib.import_module(f"{__name__}.{_module.name}"), "TWINS", {})
