"""The ASGI application. Relayed routes bypass FastAPI, which serves the rest."""

import contextlib
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from engines.wire.dialects import DIALECTS, STORED
from gateway.admin import admin_routes, describe
from gateway.connections import add_headers
from gateway.errors import ApiError
from gateway.monitoring.dashboard.routes import page_routes
from gateway.monitoring.metrics import metrics_routes
from gateway.relay import stored
from gateway.relay.bodies import HungUp, read_small, replay
from gateway.relay.calls import headers_of
from gateway.relay.intake import unknown_model
from gateway.relay.summaries import Aliases
from gateway.service import Gateway


class App:
    def __init__(self, gateway: Gateway) -> None:
        self._relay = gateway.relay
        self._api = _build_api(gateway)
        self._access = gateway.access
        self._monitoring = gateway.monitoring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        if self._access.origins and self._lets_page_in(scope, send) and method == "OPTIONS":
            await Response(status_code=204)(scope, receive, send)
        elif (dialect := DIALECTS.get(path)) and method == dialect.method:
            self._monitoring.begin(scope, dialect)
            await self._relay.handle(scope, receive, send, dialect)
        elif method in stored.ROUTES and stored.ROUTES[method].fullmatch(path):
            self._monitoring.begin(scope, STORED)
            await self._relay.handle(scope, receive, send, STORED)
        elif method != "GET" and path.startswith("/admin/"):
            with contextlib.suppress(HungUp):
                await self._admin(Request(scope, receive), send)
        else:
            await self._api(scope, receive, send)

    def _lets_page_in(self, scope: Scope, send: Send) -> bool:
        if scope["path"] not in DIALECTS and not scope["path"].startswith("/v1/"):
            return False
        headers = self._access.cors_headers(scope["method"], headers_of(scope))
        add_headers(send, headers)
        return bool(headers)

    async def _admin(self, request: Request, send: Send) -> None:
        """FastAPI would read a body of any size, and before it checks the key."""
        try:
            self._access.admin(request.headers)
            body = await read_small(request.receive, request.headers)
        except ApiError as error:
            await (await _error_reply(request, error))(request.scope, request.receive, send)
        else:
            await self._api(request.scope, replay(body), send)


def _build_api(gateway: Gateway) -> FastAPI:
    api = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, RequestValidationError):
        api.add_exception_handler(kind, _error_reply)

    async def as_admin(request: Request) -> None:
        gateway.access.admin(request.headers)

    api.include_router(admin_routes(gateway), dependencies=[Depends(as_admin)])
    api.include_router(page_routes())
    api.include_router(metrics_routes(gateway.monitoring, partial(describe, gateway)))

    @api.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Any:
        return {"status": "ok"}

    @api.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Any:
        if not gateway.fleet.ready:
            raise ApiError(503, "no_engine", "No engine is up.", retry_after=5)
        return {"status": "ready"}

    async def cards(request: Request) -> dict[str, dict[str, Any]]:
        key, fleet = gateway.access.client(request.headers), gateway.fleet
        await fleet.ask_for_models()
        served = {
            name: each.card for name, each in fleet.serving.items() if not key or key.may_use(name)
        }
        return served | {
            alias: served[model] | {"id": alias}
            for alias, model in fleet.aliases.items()
            if model in served and alias not in fleet.serving and not alias.endswith("*")
        }

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list((await cards(request)).values())})

    @api.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        known, fleet = await cards(request), gateway.fleet
        if not (card := known.get(Aliases(fleet.aliases, fleet.serving).resolve(name))):
            raise unknown_model(name, known)
        return JSONResponse(card | {"id": name})

    return api


async def _error_reply(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = ApiError(400, "invalid_parameter", first["msg"], param=str(first["loc"][-1]))
    elif isinstance(error, HTTPException) and (error.status_code == 405 or path in DIALECTS):
        error = ApiError(405, "wrong_method", f"{path[:200]} does not take {request.method}.")
    elif not isinstance(error, ApiError):
        error = ApiError(404, "unknown_route", f"This gateway has no route {path[:200]}.")
    reply = Response(error.body(path), error.status)
    reply.raw_headers += error.headers
    return reply
