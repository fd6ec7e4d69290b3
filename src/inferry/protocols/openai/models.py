"""A served model, as /v1/models shows it."""

import time

from inferry.protocols.fields import Json
from inferry.protocols.results import timestamp
from inferry.service.preview import ModelPreview
from inferry.service.served_model import ServedModel

STARTED_AT = int(time.time())


def describe_model(model: ServedModel, preview: ModelPreview, fingerprint: str | None) -> Json:
    info = model.info
    return {
        "id": model.name,
        "object": "model",
        "created": STARTED_AT,
        "owned_by": "inferry",
        "state": model.state,
        "revision": preview.revision,
        "fingerprint": fingerprint,
        "backend": info and info.backend,
        "tasks": info.tasks if info else sorted(preview.purposes or ()),
        "purposes": _purposes(preview),
        "quantization": preview.quantization,
        "max_model_len": preview.context,
        "reply_format": preview.reply_format,
        "generic_reply_format": preview.generic_reply_format,
        "defaults": (info.image_defaults if info else None) or preview.defaults,
        # Anthropic's API has the same route, with these fields.
        "type": "model",
        "display_name": model.name,
        "created_at": timestamp(STARTED_AT),
        "lifecycle": "active",
        "max_input_tokens": preview.context,
    }


def _purposes(preview: ModelPreview) -> list[str] | None:
    """What the model was made for, which may be less than it can do. None until that is known."""
    if preview.purposes is None:
        return None
    return sorted(preview.purposes | {"ocr"} if preview.writes_doctags else preview.purposes)
