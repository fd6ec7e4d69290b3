"""The ASGI application: every request is checked, routed, answered and logged here."""

import logging

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferry.core.errors import InferryError
from inferry.protocols import registry
from inferry.protocols.base import Route
from inferry.protocols.errors import HttpError
from inferry.protocols.responses import error_response
from inferry.server.call import IGNORED_FIELDS_HEADER, HttpCall, ServerContext
from inferry.server.config import Config
from inferry.server.guard import Guard
from inferry.server.metrics import Metrics
from inferry.server.reference import reference_routes
from inferry.server.routes import batches, images, ocr, playground, system

log = logging.getLogger("inferry")


def make_app(config: Config, context: ServerContext) -> ASGIApp:
    app = App(config, context)
    if not app.guard.origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=app.guard.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After", IGNORED_FIELDS_HEADER],
    )


class App:
    """The application. It serves every protocol's routes, and adds the server's own."""

    def __init__(self, config: Config, context: ServerContext) -> None:
        self.guard = Guard(config.server)
        self._context = context
        self._metrics = Metrics(context.supervisor)
        registry.check_prefixes()
        documented: list[Route[HttpCall]] = [
            *registry.protocol_routes(),
            *images.ROUTES,
            *ocr.ROUTES,
            *batches.ROUTES,
            *system.ROUTES,
            self._metrics.route,
        ]
        self._routes = [*documented, *reference_routes(documented), *playground.ROUTES]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = HttpCall(Request(scope, receive), self._context)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                MutableHeaders(scope=message).update(call.response_headers())
            await send(message)

        try:
            response = await self._respond(call)
            await response(scope, receive, send_with_headers)
        except ClientDisconnect:
            call.client_left = True
        finally:
            call.close()
            self._metrics.observe(call)

    async def _respond(self, call: HttpCall) -> Response:
        request = call.request
        try:
            self.guard.check_source(request.headers)
            route, path_params = self._find_route(request.method, request.scope["path"])
            call.route_path = route.path
            request.scope["path_params"] = path_params
            if not route.public:
                self.guard.check_key(request.headers, call.protocol.key_headers)
            return await call.run(route, path_params)
        except InferryError as error:
            return error_response(call.protocol, error)
        except ClientDisconnect:
            raise
        except Exception:
            log.exception("a request failed")
            failed = InferryError("the server failed; its log has the details")
            return error_response(call.protocol, failed)

    def _find_route(self, method: str, path: str) -> registry.RouteMatch:
        path = path.rstrip("/") or "/"
        if method == "HEAD":
            method = "GET"
        allowed = set()
        for match in registry.routes_at(path, self._routes):
            if match.route.method == method:
                return match
            allowed.add(match.route.method)
        if allowed:
            methods = ", ".join(sorted(allowed))
            raise HttpError(
                405, "method_not_allowed", f"this route takes {methods}", {"Allow": methods}
            )
        raise HttpError(
            404, "route_not_found", f"there is no route {path[:200]!r}; /docs lists them"
        )
