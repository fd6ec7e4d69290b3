"""The routes that describe the server and its models. None of them loads a model."""

import hashlib
import json

from starlette.responses import Response

from inferry import __version__
from inferry.core.checks import format_count
from inferry.core.sampling import OLLAMA_NAMES, Sampling
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.fields import Json
from inferry.protocols.ollama.bodies import OllamaShowBody
from inferry.protocols.responses import json_response
from inferry.protocols.results import timestamp
from inferry.service.catalog import DEFAULT_TAG
from inferry.service.preview import ModelPreview

# Clients go by the version to tell what they may send. This one added log probabilities.
OLLAMA_VERSION = "0.12.11"
NEVER = "2200-01-01T00:00:00Z"  # Clients need a time, and count to it in 64-bit nanoseconds.


async def version(call: Call) -> Response:
    """The version of Ollama whose API this is, and our own."""
    return json_response({"version": OLLAMA_VERSION, "inferry_version": __version__})


async def tags(call: Call) -> Response:
    """The served models that generate text or embed it."""
    models = await call.catalog.models()
    entries = []
    for model, preview in zip(models, await call.catalog.previews.of(models), strict=True):
        # Clients offer all that is listed for chat. A model that is not here yet may be for that.
        if preview.purposes is None or _capabilities(preview):
            entries.append(_entry(model.name, preview) | _stored(preview))
    return json_response({"models": entries})


async def ps(call: Call) -> Response:
    """The models that have a worker, with its memory and the time at which it will be unloaded."""
    models = call.supervisor.served_models()
    workers = {worker.model: worker for worker in call.supervisor.status().workers}
    running = [model for model in models if model.name in workers]
    entries = []
    for model, preview in zip(running, await call.catalog.previews.of(running), strict=True):
        worker = workers[model.name]
        on_gpu = model.info is not None and model.info.device != "cpu"
        gpu_bytes = worker.memory.weight_bytes if on_gpu else 0
        state = {
            "size": max(worker.memory.resident_bytes, worker.memory.weight_bytes),
            "size_vram": gpu_bytes,
            "expires_at": NEVER if worker.expires_at is None else timestamp(worker.expires_at),
            "context_length": preview.context or 0,
        }
        entries.append(_entry(model.name, preview) | state)
    return json_response({"models": entries})


async def show(call: Call) -> Response:
    """A model's capabilities, architecture, context, chat template and sampling defaults."""
    body = await call.read(OllamaShowBody)
    model = call.supervisor.served_model(await call.catalog.find(body.model or body.name))
    (preview,) = await call.catalog.previews.of([model])
    architecture = preview.architecture or "unknown"
    info = {
        "general.architecture": architecture,
        "general.basename": model.name,
        "general.parameter_count": preview.parameters,
        f"{architecture}.context_length": preview.context,
        f"{architecture}.embedding_length": preview.hidden_size,
    }
    return json_response(
        {
            "capabilities": _capabilities(preview),
            "details": _details(preview),
            "model_info": {key: value for key, value in info.items() if value},
            "modified_at": timestamp(preview.files.modified_at),
            "parameters": _parameters(preview.defaults),
            "template": preview.chat_template or "",
        }
    )


def _entry(name: str, preview: ModelPreview) -> Json:
    """Open WebUI adds the default tag to a name that has none, and then looks it up in the list."""
    tagged = name if ":" in name else name + DEFAULT_TAG
    digest = preview.files.digest or hashlib.sha256(ascii(name).encode()).hexdigest()
    return {"name": tagged, "model": tagged, "digest": digest, "details": _details(preview)}


def _stored(preview: ModelPreview) -> Json:
    return {
        "modified_at": timestamp(preview.files.modified_at),
        "size": preview.files.size,
        "capabilities": _capabilities(preview),
    }


def _capabilities(preview: ModelPreview) -> list[str]:
    purposes = preview.purposes or set()
    has = {
        "completion": "text" in purposes,
        "tools": preview.reply_format is not None,
        "thinking": preview.thinks,
        "vision": "vision" in purposes,
        "insert": preview.infills,
        "embedding": "feature-extraction" in purposes,
    }
    return [capability for capability, present in has.items() if present]


def _details(preview: ModelPreview) -> Json:
    return {
        "parent_model": "",
        "format": preview.file_format or "",
        "family": preview.architecture or "",
        "families": [preview.architecture] if preview.architecture else [],
        "parameter_size": format_count(preview.parameters) if preview.parameters else "",
        "quantization_level": preview.quantization or "",
    }


def _parameters(defaults: Sampling) -> str:
    """The sampling defaults, a line for each value, as in a Modelfile."""
    lines = []
    for name, option in OLLAMA_NAMES.items():
        given = getattr(defaults, option)
        if given is not None:
            values = given if isinstance(given, list) else [given]
            lines += [f"{name} {json.dumps(value, ensure_ascii=False)}" for value in values]
    return "\n".join(lines)


ROUTES = [
    Route("GET", "/api/version", version),
    Route("GET", "/api/tags", tags),
    Route("GET", "/api/ps", ps),
    Route("POST", "/api/show", show, OllamaShowBody),
]
