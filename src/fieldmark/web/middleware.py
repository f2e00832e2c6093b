"""What every request goes through: the Host and Origin checks, and the security headers."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_SECONDS = 5
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def json_response(status: int, **content: Any) -> Response:
    # In ASCII, since a class named after a folder need not be valid Unicode.
    return Response(json.dumps(content), status, media_type="application/json")


@dataclass
class SameOriginMiddleware:
    """Refuses other sites' pages and, if `local_only`, any host name but a loopback one."""

    app: ASGIApp
    local_only: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # Closing on a client that is still sending would reset it before it reads the answer.
        closes = headers.get("connection", "").lower() == "close"
        must_drain = scope["method"] == "POST" and closes and "expect" not in headers

        async def receive_and_note() -> Message:
            nonlocal must_drain
            message = await receive()
            must_drain &= message.get("more_body", False)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        while must_drain:
                            await receive_and_note()
            await send(message)

        app, host, origin = self.app, headers.get("host", ""), headers.get("origin")
        # A web site can point its own name at 127.0.0.1, or have a visitor's browser post here.
        if self.local_only and not _is_local(host):
            message = "This server answers only as localhost or a loopback address."
            app = json_response(403, error=message)
        elif origin is not None and origin.partition("://")[2] != host:
            app = json_response(403, error="Pages of other sites may not use this server.")
        await app(scope, receive_and_note, send_with_headers)


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
