"""A served model, as /v1/models shows it."""

import contextlib
import time

from inferry.backends import choice
from inferry.checkpoints import advice
from inferry.core.errors import InferryError
from inferry.core.options import ModelOptions
from inferry.core.sampling import Sampling
from inferry.protocols.fields import Json
from inferry.service.catalog import on_disk, purposes_of
from inferry.service.served_model import ServedModel

STARTED_AT = int(time.time())


def describe_model(model: ServedModel) -> Json:
    """The model's entry. For one that has never loaded this reads files, so call it in a thread."""
    options = model.options
    info = model.info
    revision, defaults = (info.revision, info.defaults) if info else _declared(options)
    purposes = purposes_of(model)
    return {
        "id": model.name,
        "object": "model",
        "created": STARTED_AT,
        "owned_by": "inferry",
        "state": model.state,
        "revision": revision,
        "backend": info and info.backend,
        "tasks": info.tasks if info else sorted(purposes or ()),
        "quantization": info.quantization if info else options.quant or _usual_quant(options),
        "max_model_len": info.context if info else options.context,
        "defaults": (info.image_defaults if info else None) or defaults,
    }


def _usual_quant(options: ModelOptions) -> str | None:
    """The quantization that a load would choose, where the model's configuration tells."""
    with contextlib.suppress(InferryError):
        if checkpoint := on_disk(options):
            return choice.usual_quant(checkpoint, options)
    return None


def _declared(options: ModelOptions) -> tuple[str | None, Sampling]:
    """The revision and the sampling defaults of a model that has not loaded."""
    with contextlib.suppress(InferryError):  # Its load will say what is wrong.
        if checkpoint := on_disk(options):
            return checkpoint.revision, options.defaults.over(advice.sampling_defaults(checkpoint))
    return None, options.defaults
