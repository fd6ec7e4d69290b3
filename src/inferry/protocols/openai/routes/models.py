"""Listing, loading and unloading models."""

import asyncio

from starlette.responses import Response

from inferry.core.requests import DescribeRequest
from inferry.core.results import ModelInfo
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import ModelBody, UnloadBody
from inferry.protocols.openai.models import describe_model
from inferry.protocols.responses import json_response
from inferry.service.fingerprints import served_fingerprint
from inferry.service.served_model import ServedModel
from inferry.system.concurrency import to_cancellable_thread


async def list_models(call: Call) -> Response:
    """The served models, with their context, quantization, reply format and sampling defaults.

    A large local model's `fingerprint` is null until `?fingerprints=true` has had its files hashed.
    """
    data = await _entries(call, await call.catalog.models())
    return json_response({"object": "list", "data": data})


async def retrieve(call: Call) -> Response:
    """One served model."""
    return await _describe(call, await call.catalog.find(call.path_params["model"]))


async def load(call: Call) -> Response:
    """Loads a model now, and answers once it is ready."""
    body = await call.read(ModelBody)
    await call.ask(body.model, DescribeRequest(), ModelInfo)
    return await _describe(call, await call.catalog.find(body.model))


async def unload(call: Call) -> Response:
    """Ends a model's worker. With unfinished jobs it is a 409, unless `force` cancels them."""
    body = await call.read(UnloadBody)
    name = await call.catalog.find(body.model)
    await asyncio.to_thread(call.supervisor.unload, name, body.force)
    return await _describe(call, name)


async def _describe(call: Call, name: str) -> Response:
    (entry,) = await _entries(call, [call.supervisor.served_model(name)])
    return json_response(entry)


async def _entries(call: Call, models: list[ServedModel]) -> list[Json]:
    wait = call.query_params.get("fingerprints") == "true"
    previews = await call.catalog.previews.of(models)
    fingerprints = await to_cancellable_thread(
        lambda: [served_fingerprint(model, wait=wait) for model in models]
    )
    return list(map(describe_model, models, previews, fingerprints))


ROUTES = [
    Route("GET", "/v1/models", list_models),
    Route("POST", "/v1/models/load", load, ModelBody),
    Route("POST", "/v1/models/unload", unload, UnloadBody),
    Route("GET", "/v1/models/{model:path}", retrieve),
]
