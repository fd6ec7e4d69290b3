"""The ASGI application: every request is checked, routed, answered and logged here."""

import logging

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferry.core.errors import InferryError
from inferry.protocols.openai.errors import HttpError
from inferry.server.call import UNKNOWN_FIELDS_HEADER, Call, ServerContext
from inferry.server.config import Config
from inferry.server.endpoint import Endpoint
from inferry.server.guard import Guard
from inferry.server.metrics import Metrics
from inferry.server.reference import reference_endpoints
from inferry.server.responses import error_response
from inferry.server.routes import (
    batches,
    generation,
    images,
    models,
    ocr,
    pipelines,
    playground,
    system,
    tokens,
)

log = logging.getLogger("inferry")


def make_app(config: Config, backing: ServerContext) -> ASGIApp:
    app = App(config, backing)
    if not app.guard.origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=app.guard.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After", UNKNOWN_FIELDS_HEADER],
    )


class App:
    def __init__(self, config: Config, backing: ServerContext) -> None:
        self.guard, self._backing = Guard(config.server), backing
        self._metrics = Metrics(backing.supervisor)
        endpoints = [
            *generation.ENDPOINTS,
            *pipelines.ENDPOINTS,
            *images.ENDPOINTS,
            *ocr.ENDPOINTS,
            *batches.ENDPOINTS,
            *tokens.ENDPOINTS,
            *models.ENDPOINTS,
            *system.ENDPOINTS,
        ]
        endpoints.append(self._metrics.endpoint)
        endpoints += reference_endpoints(endpoints.copy()) + playground.ENDPOINTS
        self._routes = [(compile_path(endpoint.path)[0], endpoint) for endpoint in endpoints]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(Request(scope, receive), self._backing)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                MutableHeaders(scope=message).update(
                    call.headers | {"X-Content-Type-Options": "nosniff"}
                )
            await send(message)

        try:
            await (await self._respond(call))(scope, receive, send_with_headers)
        except ClientDisconnect:
            call.client_left = True
        finally:
            call.close()
            self._metrics.observe(scope.get("inferry.route", "other"), call)

    async def _respond(self, call: Call) -> Response:
        try:
            self.guard.check_source(call.request.headers)
            endpoint = self._route(call.request.scope)
            if not endpoint.public:
                self.guard.check_key(call.request.headers)
            return await endpoint.handler(call)
        except InferryError as error:
            return error_response(error)
        except ClientDisconnect:
            raise
        except Exception:
            log.exception("a request failed")
            return error_response(InferryError("the server failed; its log has the details"))

    def _route(self, scope: Scope) -> Endpoint:
        path = scope["path"].rstrip("/") or "/"
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        allowed = set()
        for pattern, endpoint in self._routes:
            if match := pattern.fullmatch(path):
                if endpoint.method == method:
                    scope["path_params"], scope["inferry.route"] = match.groupdict(), endpoint.path
                    return endpoint
                allowed.add(endpoint.method)
        if methods := ", ".join(sorted(allowed)):
            raise HttpError(
                405, "method_not_allowed", f"this route takes {methods}", {"Allow": methods}
            )
        raise HttpError(
            404, "route_not_found", f"there is no route {path[:200]!r}; /docs lists them"
        )
