"""The native architectures, one file each. A file is found by being in this folder.

A class offers itself for the `model_types` of config.json that it names. A decoder may also name
a `gguf_architecture`. A vision tower names the `wrapper_types` of the models that have it.
`decoder.py`, `encoder.py` and `vision.py` hold what the families have in common.
"""

import functools
import importlib
import pkgutil
from typing import Any, TypeVar

import msgspec

from inferry.backends.native.architectures.decoder import Decoder
from inferry.backends.native.architectures.encoder import Encoder
from inferry.backends.native.architectures.idefics3 import Idefics3
from inferry.backends.native.architectures.pooled_decoders import POOLED_DECODERS, PooledDecoder
from inferry.backends.native.architectures.vision import VisionTransformer
from inferry.checkpoints import multimodal
from inferry.checkpoints.folder import CONFIG, Checkpoint
from inferry.checkpoints.gguf.checkpoint import GgufCheckpoint
from inferry.checkpoints.readers import unsupported_quantization
from inferry.core.errors import CheckpointError, UnsupportedModelError

A = TypeVar("A", bound=Decoder | Idefics3 | Encoder)
M = TypeVar("M", bound=Decoder | Idefics3 | Encoder | PooledDecoder)
TYPE_LISTS = ("model_types", "wrapper_types")


def read_decoder(checkpoint: Checkpoint) -> Decoder | Idefics3:
    """The model that a checkpoint describes. It needs only config.json, or a GGUF's header."""
    if isinstance(checkpoint, GgufCheckpoint):
        return _supported(checkpoint, _from_gguf(checkpoint))
    model = _from_config(checkpoint, multimodal.text_config(checkpoint), decoders())
    # The text model of a multimodal checkpoint goes by the name of the whole.
    model = msgspec.structs.replace(model, model_type=checkpoint.config["model_type"])
    return _supported(checkpoint, model)


def read_encoder(checkpoint: Checkpoint) -> Encoder | PooledDecoder:
    classes: dict[str, type[Encoder | Decoder]] = {**_by_model_type(Encoder), **POOLED_DECODERS}
    config = checkpoint.config
    found = classes.get(str(config.get("model_type")))
    if found and isinstance(checkpoint, GgufCheckpoint):
        model = found.from_gguf(checkpoint)
    else:
        if found and issubclass(found, Encoder):
            config = found.usual_config(config)
        model = _from_config(checkpoint, config, classes)
    if isinstance(model, Decoder):
        return _supported(checkpoint, PooledDecoder(model, checkpoint))
    return _supported(checkpoint, model)


def decoders() -> dict[str, type[Decoder | Idefics3]]:
    """By `model_type`."""
    return {**_by_model_type(Decoder), **_by_model_type(Idefics3)}


def towers() -> list[type[VisionTransformer]]:
    return [each for each in _all_classes() if issubclass(each, VisionTransformer)]


def _by_model_type(base: type[A]) -> dict[str, type[A]]:
    classes = [each for each in _all_classes() if issubclass(each, base)]
    return {model_type: each for each in classes for model_type in each.model_types}


@functools.cache
def _all_classes() -> list[type]:
    """Every class in this folder that names model types of its own."""
    classes = []
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        for value in vars(module).values():
            is_defined_here = isinstance(value, type) and value.__module__ == module.__name__
            if is_defined_here and not vars(value).keys().isdisjoint(TYPE_LISTS):
                classes.append(value)
    return classes


def _from_config(checkpoint: Checkpoint, config: dict[str, Any], classes: dict[str, type[A]]) -> A:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in classes:
        raise UnsupportedModelError(
            f"{checkpoint.source} has the architecture {model_type!r}, "
            f"and the native backend runs {', '.join(sorted(classes))}"
        )
    try:
        return msgspec.convert(config, classes[model_type])
    except (RecursionError, msgspec.ValidationError) as error:
        raise CheckpointError(f"{checkpoint.path_of(CONFIG)} is damaged: {error}") from None


def _from_gguf(checkpoint: GgufCheckpoint) -> Decoder:
    checkpoint.require_setting("attention.causal", True)
    checkpoint.require_setting("pooling_type", 0)
    classes = _by_model_type(Decoder).values()
    for each in classes:
        if each.reads_gguf(checkpoint):
            return each.from_gguf(checkpoint)
    supported = sorted({each.gguf_architecture for each in classes if each.gguf_architecture})
    raise UnsupportedModelError(
        f"{checkpoint.path} has the architecture {checkpoint.architecture!r}; GGUF files of "
        f"{', '.join(supported)} are supported, and others as safetensors"
    )


def _supported(checkpoint: Checkpoint, model: M) -> M:
    if feature := unsupported_quantization(checkpoint) or model.unsupported_feature():
        raise UnsupportedModelError(
            f"{checkpoint.source} uses {feature}, which the native backend lacks"
        )
    return model
