"""Carries requests for /admin and /metrics to the lead, which alone knows the whole gateway."""

import asyncio
import contextlib
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.access import Access
from gateway.cluster.workers.channel import Channel
from gateway.errors import ApiError
from gateway.relay.bodies import HungUp, read_small, replay
from gateway.relay.calls import headers_of

_TIMEOUT = 60.0  # seconds
_PASSED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string")


class Tunnel:
    """ASGI middleware, in a worker."""

    def __init__(self, app: ASGIApp, access: Access, channel: Channel) -> None:
        self._app = app
        self._access = access
        self._channel = channel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith(("/admin/", "/metrics")):
            await self._app(scope, receive, send)
            return
        with contextlib.suppress(HungUp):
            for message in await self._reply(scope, receive):
                await send(message)

    async def _reply(self, scope: Scope, receive: Receive) -> list[Message]:
        try:
            headers = headers_of(scope)
            if scope["path"].startswith("/admin/"):
                self._access.admin(headers)  # as the lead will, but before a body is read
            body = await read_small(receive, headers)
            passed = {key: scope[key] for key in (*_PASSED, "headers")}
            reply: list[Message] | None = await self._channel.ask("admin", [passed, body], _TIMEOUT)
            if not reply:
                message = "The gateway's lead process did not answer; see its log."
                raise ApiError(503, "lead_unavailable", message, retry_after=1)
        except ApiError as error:
            return [
                {"type": "http.response.start", "status": error.status, "headers": error.headers},
                {"type": "http.response.body", "body": error.body()},
            ]
        return reply


async def answer(app: ASGIApp, scope: dict[str, Any], body: bytes) -> list[Message]:
    """Run a tunnelled request, in the lead."""
    reply: list[Message] = []

    async def send(message: Message) -> None:
        reply.append(message)

    headers = [tuple(header) for header in scope["headers"]]
    await asyncio.wait_for(app(scope | {"headers": headers}, replay(body), send), _TIMEOUT)
    return reply
