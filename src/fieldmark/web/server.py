"""`fieldmark.serve` and `fieldmark.label`: listen, and answer until stopped."""

import math
import os
import re
import secrets
import socket
import sys
import time
import webbrowser
from contextlib import closing, suppress
from os import PathLike
from typing import TYPE_CHECKING, Any

from fieldmark.errors import FieldmarkError, require
from fieldmark.inference.model import Model, load
from fieldmark.progress import logger
from fieldmark.web.jobs import Jobs
from fieldmark.web.listener import address, is_loopback, listen, make_server, running

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from fieldmark.labelling.api import Labelling, LabellingStatus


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
        server = make_server(serving_app(model, listener, max_upload_mb))
        if not is_loopback(listener):
            logger.warning("Note: there is no login. Whoever can reach this address can use it.")
        logger.info(f"Serving {len(model.classes):,} classes at {address(listener)} (Ctrl-C stops)")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def label(
    photos: str | PathLike[str],
    out: str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 7861,
    token: str | None = None,
    open_browser: bool = True,
    **options: Any,
) -> "LabellingStatus":
    """Serve a page for labelling photos, until interrupted. Called again, it goes on.

    Args:
        photos: A folder or table of photos. They are only read.
        out: The folder for the labels. Its labels.csv is data for `train`.
        host: The address to listen on; "0.0.0.0" lets in other machines, with the token.
        port: The port; 0 takes any free one.
        token: The secret that every request must bring. By default it is FIELDMARK_TOKEN, or else
            a random one, or on a loopback address none.
        open_browser: Open the page, if this runs in a terminal on a desktop.
        **options: Those of `Labelling`, such as `classes`, `labels`, `model` and `backbone`.

    Returns:
        The counts when it was stopped.

    Example:
        >>> fieldmark.label("archive/", "labels/", classes=["oak", "elm"])
    """
    require("serve", "label", "fastapi", "uvicorn")
    from fieldmark.labelling.api import Labelling

    with listen(host, port) as listener:
        token = choose_token(token, is_loopback(listener))
        url = address(listener) + (f"/?token={token}" if token else "")
        with Labelling(photos, out, **options) as labelling:
            with (
                closing(Jobs(labelling)) as jobs,
                running(labelling_app(labelling, jobs, listener, token), listener) as thread,
                suppress(KeyboardInterrupt),
            ):
                if not is_loopback(listener):
                    logger.warning(
                        "Note: whoever has this link can see and label the photos, and the "
                        "connection is not encrypted."
                    )
                logger.info(f"Label the photos at {url} (Ctrl-C stops)")
                if open_browser and _has_desktop():
                    webbrowser.open(url)
                while thread.is_alive():  # on Windows, Ctrl-C cannot interrupt `join`
                    time.sleep(0.2)
            return labelling.status()


def serving_app(model: Model, listener: socket.socket, max_upload_mb: float) -> "ASGIApp":
    from fieldmark.web.app import create_app
    from fieldmark.web.middleware import SameOriginMiddleware

    return SameOriginMiddleware(create_app(model, max_upload_mb), is_loopback(listener))


def labelling_app(
    labelling: "Labelling", jobs: Jobs, listener: socket.socket, token: str | None
) -> "ASGIApp":
    from fieldmark.web.labelling.app import create_app
    from fieldmark.web.middleware import SameOriginMiddleware, TokenMiddleware

    app: ASGIApp = create_app(labelling, jobs)
    if token:
        # A host's ports share their cookies, so each server's needs a name of its own.
        app = TokenMiddleware(app, token, cookie=f"fieldmark-{listener.getsockname()[1]}")
    return SameOriginMiddleware(app, is_loopback(listener), private=True)


def choose_token(given: str | None, on_loopback: bool) -> str | None:
    token = os.environ.get("FIELDMARK_TOKEN") or None if given is None else given
    if token is None:
        return None if on_loopback else secrets.token_urlsafe(18)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,256}", token):
        raise FieldmarkError(
            f"{'FIELDMARK_TOKEN' if given is None else '--token'} must be 16 to 256 letters, "
            "digits, hyphens or underscores. Leave it out to get a random one."
        )
    return token


def _has_desktop() -> bool:
    """Whether a person started this, at a screen on which a browser would appear."""
    if not (sys.stderr and sys.stderr.isatty()) or "SSH_CONNECTION" in os.environ:
        return False
    has_display = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    return has_display or sys.platform in ("darwin", "win32")
