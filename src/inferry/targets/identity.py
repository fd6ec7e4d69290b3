"""What tells one model from another, when a run decides which earlier results still hold.

These texts are hashed into batch outputs and OCR journals. Changing one makes stored work run
again. For OCR with a local model, the identity comes from `TextModel.as_vision_model`.
"""

import json

import msgspec

from inferry.core.options import ModelOptions
from inferry.service.catalog import CatalogConfig

_SHAPING_OPTIONS = ("source", "quant", "truncate", "onnx_file")


def remote_identity(model: str | None) -> str:
    """A server does not say what it has behind a name, so only the name counts."""
    return f"served: {model or ''}"


def row_identity(config: CatalogConfig, model: str | None) -> str:
    """For the local model that a row names; or, where it names none, all that could answer it."""
    if model:
        candidates = [config.options_for(model)]
    else:
        candidates = [config.named.get(name) for name in config.defaults or config.named]
    return json.dumps([_describe(each) for each in candidates if each], sort_keys=True)


def _describe(options: ModelOptions) -> dict[str, object]:
    """Only options that are set count, so adding an option leaves stored hashes as they were."""
    defaults = msgspec.structs.asdict(options.defaults)
    described = {name: value for name, value in defaults.items() if value is not None}
    for name in _SHAPING_OPTIONS:
        if getattr(options, name):
            described[name] = getattr(options, name)
    return described
