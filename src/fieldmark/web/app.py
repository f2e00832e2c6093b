"""The application: a page to drop photos on, and POST /predict, which the page also calls."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader
from starlette.requests import ClientDisconnect

from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.inference.model import Model
from fieldmark.interpret.cam import evidence, methods_for
from fieldmark.interpret.pictures import image_uri
from fieldmark.web.middleware import json_response

MAX_WAITING = 64  # photos on their way in, or in line for the model
UPLOAD_SECONDS = 60
_THEME = Path(__file__).parent / "labelling/static/theme.css"


def create_app(model: Model, max_upload_mb: float) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={404: _not_found, 405: _not_found, HTTPException: _refusal},
    )
    templates = Environment(loader=PackageLoader("fieldmark.web"), autoescape=True)
    page = templates.get_template("index.html").render(
        model=model,
        max_upload_mb=max_upload_mb,
        flags_unknown=model.rule.calibration.unknown_below is not None,
    )
    app.add_route("/", lambda _: HTMLResponse(page))
    app.add_route("/predict", Predictor(model, max_upload_mb).answer, methods=["POST"])
    app.add_route("/static/theme.css", lambda _: FileResponse(_THEME))
    app.mount("/static", StaticFiles(packages=[("fieldmark.web", "static")]))
    return app


class Predictor:
    """The handler of POST /predict."""

    def __init__(self, model: Model, max_upload_mb: float) -> None:
        self.model = model
        self.max_upload_mb = max_upload_mb
        self.waiting = 0
        # One thread: it bounds memory, and a CAM's hooks must not see another request's pass.
        self.worker = ThreadPoolExecutor(1)

    async def answer(self, request: Request) -> Response:
        if self.waiting >= MAX_WAITING:
            raise HTTPException(503, "Too many photos are waiting. Send this one again shortly.")
        self.waiting += 1
        try:
            top, with_evidence = _options(request)
            with TemporaryDirectory(prefix="fieldmark-upload-") as folder:
                photo = Path(folder, "photo")
                await self._receive(request, photo)
                job = self.worker.submit(self._label, photo, top, with_evidence)
                return json_response(200, **await asyncio.wrap_future(job))
        except UnreadablePhoto as error:
            return json_response(400, error=f"Cannot read the photo: {error.reason}.")
        except OSError as error:
            return json_response(507, error=f"The server cannot store the photo: {error.strerror}.")
        finally:
            self.waiting -= 1

    async def _receive(self, request: Request, photo: Path) -> None:
        limit, size = self.max_upload_mb * 1e6, 0
        too_large = HTTPException(
            413, f"The photo is larger than {self.max_upload_mb:g} MB. Scale it down."
        )
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                with photo.open("wb") as file:
                    async for chunk in request.stream():
                        size += len(chunk)
                        if size > limit:
                            raise too_large
                        file.write(chunk)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(
                408, f"The photo did not arrive within {UPLOAD_SECONDS} seconds. Send it again."
            ) from None

    def _label(self, path: Path, top: int, with_evidence: bool) -> dict[str, Any]:
        # Decoded here, since the feature store keeps the features of files but not of images.
        photo = decode(path, self.model.bundle.preprocessing.decode_side)
        (prediction,) = self.model.predict(photo, top=top)
        answer = prediction.to_dict()
        if with_evidence and methods_for(self.model):
            found = evidence(self.model, photo, prediction.label)
            answer |= {"photo": image_uri(found.photo), "evidence": image_uri(found.picture())}
        return answer


async def _refusal(_: Request, error: HTTPException) -> Response:
    return json_response(error.status_code, error=error.detail)


async def _not_found(_: Request, __: Exception) -> Response:
    return json_response(404, error="There is only the page at / and POST /predict.")


def _options(request: Request) -> tuple[int, bool]:
    if request.headers.get("content-type", "").startswith(("multipart/", "application/json")):
        raise HTTPException(
            415, "Send the photo's bytes as the body: curl --data-binary @photo.jpg"
        )
    given = {"top": "5", "evidence": "false", **request.query_params}
    top, wanted = given.pop("top"), given.pop("evidence").lower()
    is_count = top.isdecimal() and len(top) < 10 and int(top) > 0
    if given or not is_count or wanted not in ("true", "false"):
        raise HTTPException(
            400, "The options are top=N, with N from 1, and evidence=true or false."
        )
    return int(top), wanted == "true"
