"""What every request goes through: the Host, Origin and token checks, and the security headers."""

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_SECONDS = 5
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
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
    private: bool = False  # also refuse what other sites embed, which comes without an Origin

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
                sent = MutableHeaders(scope=message)
                sent.update(_HEADERS)
                # Left to guess, a browser would go on using old scripts after an upgrade.
                sent.setdefault("Cache-Control", "no-cache")
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        while must_drain:
                            await receive_and_note()
            await send(message)

        app, host, origin = self.app, headers.get("host", ""), headers.get("origin")
        is_foreign = origin is not None and origin.partition("://")[2] != host
        # A web site can point its own name at 127.0.0.1, or have a visitor's browser post here.
        if self.local_only and not _is_local(host):
            message = "This server answers only as localhost or a loopback address."
            app = json_response(403, error=message)
        elif is_foreign or (self.private and _is_embedded(headers)):
            app = json_response(403, error="Pages of other sites may not use this server.")
        await app(scope, receive_and_note, send_with_headers)


@dataclass
class TokenMiddleware:
    """Requires the token as a cookie or Bearer header. Opening /?token=... sets the cookie."""

    app: ASGIApp
    token: str
    cookie: str  # its name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        is_page = (scope["method"], scope["path"]) == ("GET", "/")
        message = "This needs a token. Open the whole link that `fieldmark label` last printed."
        app: ASGIApp
        response: Response
        if is_page and self._matches(request.query_params.get("token", "")):
            # The redirect takes the token out of the address bar. A strict cookie would not follow
            # it when the link is opened from another site, such as a mailbox.
            app = response = RedirectResponse("./", 303, {"Cache-Control": "no-store"})
            response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
        elif self._matches(request.cookies.get(self.cookie, "")) or (
            scheme.lower() == "bearer" and self._matches(bearer.strip())
        ):
            app = self.app
        else:
            app = response = (
                PlainTextResponse(message, 401) if is_page else json_response(401, error=message)
            )
            response.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)

    def _matches(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self.token.encode())


def _is_embedded(headers: Headers) -> bool:
    """Whether the browser says that another site's page asks, other than by following a link."""
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_foreign and headers.get("sec-fetch-dest") != "document"


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
