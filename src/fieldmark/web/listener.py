"""The socket and the uvicorn server that `serve` and `label` share."""

import mimetypes
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import TYPE_CHECKING

from fieldmark.errors import FieldmarkError

if TYPE_CHECKING:
    import uvicorn
    from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port < 2**16:  # an empty host would mean every address
        raise FieldmarkError(f"Give --host an address and --port 0 to 65535, not '{host}', {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise FieldmarkError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from error
    # Connections inherit this. Without it, a body can wait 40 ms behind its own headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(listener: socket.socket) -> str:
    """The URL to open. For a listener on every address, it holds this machine's name."""
    host, port = listener.getsockname()[:2]
    if ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def make_server(app: "ASGIApp") -> "uvicorn.Server":
    import uvicorn

    # Windows' registry often says text/plain, and a browser then refuses to run the script.
    mimetypes.add_type("text/javascript", ".js")
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_level="warning",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)


@contextmanager
def running(app: "ASGIApp", listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve in a thread during the block, and then finish the requests that are under way."""
    server = make_server(app)
    thread = threading.Thread(target=server.run, args=([listener],), name="server")
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
