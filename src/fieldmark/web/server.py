"""Listen, and serve a model until stopped."""

import math
import socket
from contextlib import suppress
from ipaddress import ip_address
from os import PathLike
from typing import TYPE_CHECKING

from fieldmark.errors import FieldmarkError, require
from fieldmark.inference.model import Model, load
from fieldmark.progress import logger

if TYPE_CHECKING:
    import uvicorn


def serve(
    model: Model | str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    max_upload_mb: float = 25,
    device: str = "auto",
) -> None:
    """Serve a page to drop photos on, and POST /predict for programs, until interrupted.

    Args:
        model: A loaded model, a run folder or its model.safetensors.
        host: The address to listen on; "0.0.0.0" lets in other machines.
        port: The port; 0 takes any free one.
        max_upload_mb: The largest photo accepted. Nothing of an upload is kept.
        device: Where a model that is not loaded yet runs.

    Example:
        >>> fieldmark.serve("runs/moths", port=8000)
    """
    require("serve", "serve", "fastapi", "uvicorn")
    if not 0 < max_upload_mb < math.inf:
        raise FieldmarkError(f"--max-upload-mb must be a number above 0, not {max_upload_mb}.")
    with listen(host, port) as listener:
        model = model if isinstance(model, Model) else load(model, device=device)
        server = make_server(model, listener, max_upload_mb)
        if not _is_loopback(listener):
            logger.warning("Note: there is no login. Whoever can reach this address can use it.")
        logger.info(f"Serving {len(model.classes):,} classes at {address(listener)} (Ctrl-C stops)")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port < 2**16:  # an empty host would mean every address
        raise FieldmarkError(f"Give --host an address and --port 0 to 65535, not '{host}', {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from error


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(model: Model, listener: socket.socket, max_upload_mb: float) -> "uvicorn.Server":
    import uvicorn

    from fieldmark.web.app import create_app
    from fieldmark.web.middleware import SameOriginMiddleware

    config = uvicorn.Config(
        SameOriginMiddleware(create_app(model, max_upload_mb), local_only=_is_loopback(listener)),
        lifespan="off",
        log_level="warning",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)


def _is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback
