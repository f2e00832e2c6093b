"""What reaches the application: its one route and the page's own files, and nothing else.

Gradio also has routes that store uploads, read files, fetch addresses and edit code. They change
from release to release, so those that are needed are listed, rather than those that are not.
"""

import asyncio
import re
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fieldmark.app.route import error_response

_PAGE_FILES = re.compile(
    r"/(config|theme\.css|manifest\.json|favicon\.ico|gradio_api/info"
    r"|(assets|static)(/[\w@-][\w@.-]*)+)?"
)
_DRAIN_SECONDS = 5
_HEADERS = {
    # Gradio's page needs inline scripts and eval, but no other site.
    "Content-Security-Policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Gate:
    """ASGI middleware that checks Host and Origin, and lets only the listed routes through."""

    def __init__(self, app: ASGIApp, *, local_only: bool) -> None:
        self.app = app
        self.local_only = local_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return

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

        if scope["path"] != "/predict":
            scope = {**scope, "query_string": b""}  # a query can name a file of Gradio's
        await (self._reject(scope, headers) or self.app)(scope, receive_and_note, send_with_headers)

    def _reject(self, scope: Scope, headers: Headers) -> Response | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A web site can point its own name at 127.0.0.1, or have a visitor's browser post here.
        if self.local_only and not _is_local(host):
            return error_response(
                403, "This server answers only as localhost or a loopback address."
            )
        if origin is not None and origin.partition("://")[2] != host:
            return error_response(403, "Pages of other sites may not use this server.")
        if scope["path"] == "/predict":
            is_open = scope["method"] == "POST"
        else:
            is_open = scope["method"] in ("GET", "HEAD") and bool(
                _PAGE_FILES.fullmatch(scope["path"])
            )
        return (
            None
            if is_open
            else error_response(404, "There is only the page at / and POST /predict.")
        )


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
