"""The application: the page, its photos, and one JSON route for each method of `Labelling`."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.resources import files
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from fieldmark.errors import FieldmarkError
from fieldmark.labelling.api import Labelling, Suggestion
from fieldmark.labelling.results import ConflictError
from fieldmark.web.jobs import Jobs
from fieldmark.web.labelling import bodies
from fieldmark.web.labelling.replies import photo_json, status_json
from fieldmark.web.middleware import json_response
from fieldmark.web.thumbnails import Thumbnails

MAX_BODY_BYTES = 2**20
SIDES = {"small": 192, "medium": 448, "large": 896, "full": 2048}


def create_app(labelling: Labelling, jobs: Jobs) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={
            FieldmarkError: _user_error,
            HTTPException: _refusal,
            RequestValidationError: _bad_request,
        },
    )
    page = files(__package__).joinpath("index.html").read_text(encoding="utf-8")
    thumbnails = Thumbnails()

    async def same_folder(x_labelling: Annotated[str | None, Header()] = None) -> None:
        # An open tab may outlive the server, and find another --out behind the same port.
        if x_labelling not in (None, labelling.id):
            raise HTTPException(412, "Other photos are served here now. Reload the page.")

    @app.get("/photos/{folder}/{item}/{index}/{size}")
    def photo(
        folder: str,
        item: int,
        index: int,
        size: Literal["small", "medium", "large", "full"],
        whole: bool = False,
    ) -> Response:
        try:
            photos = labelling.item(item).photos if folder == labelling.id else ()
            if not 0 <= index < len(photos):
                raise HTTPException(404, "There is no such photo.")
            content = thumbnails.jpeg(photos[index], SIDES[size], whole)
        except FieldmarkError as error:
            raise HTTPException(404, str(error)) from None
        headers = {"Cache-Control": "private, max-age=3600"}
        return Response(content, headers=headers, media_type="image/jpeg")

    app.add_route("/", lambda _: HTMLResponse(page))
    for routes in (_questions(labelling, jobs), _changes(labelling), _jobs(jobs)):
        app.include_router(routes, prefix="/api", dependencies=[Depends(same_folder)])
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    return app


def _questions(labelling: Labelling, jobs: Jobs) -> APIRouter:
    """Routes that change no label."""
    routes = APIRouter()

    def listing(
        method: Callable[..., list[Suggestion]], *arguments: Any, **options: Any
    ) -> Response:
        step = labelling.step  # read first, so that an answer given meanwhile counts as newer
        photos = [photo_json(each) for each in method(*arguments, **options, wait=False)]
        return json_response(200, step=step, photos=photos)

    @routes.get("/status")
    def status() -> Response:
        return json_response(200, **status_json(labelling), job=jobs.state())

    @routes.post("/page")
    def page(body: bodies.Page) -> Response:
        return listing(labelling.page, **body.model_dump())

    @routes.post("/similar")
    def similar(body: bodies.Similar) -> Response:
        return listing(labelling.similar, body.photo, body.count)

    @routes.post("/examples")
    def examples(body: bodies.Examples) -> Response:
        return listing(labelling.examples, body.label, body.count, near=body.near)

    @routes.post("/doubted")
    def doubted(body: bodies.Listing) -> Response:
        return listing(labelling.doubted, body.count)

    @routes.post("/to-review")
    def to_review(body: bodies.Listing) -> Response:
        return listing(labelling.to_review, body.count)

    @routes.post("/audit")
    def audit(body: bodies.Audit) -> Response:
        return listing(labelling.audit, body.count, max_error=body.max_error)

    @routes.post("/plan-audit")
    def plan_audit(body: bodies.Plan) -> Response:
        return json_response(200, **asdict(labelling.plan_audit(body.max_error, wait=False)))

    @routes.post("/likely")
    def likely(body: bodies.Likely) -> Response:
        likely = {each: labelling.likely(each, wait=False) for each in body.photos}
        return json_response(200, likely=likely)

    return routes


def _changes(labelling: Labelling) -> APIRouter:
    """Routes that answer once their change is stored, with the steps that undo it."""
    routes = APIRouter()

    @routes.post("/answers")
    def answers(body: bodies.Answers) -> Response:
        steps = []
        if labels := {each.photo: each.label for each in body.answers}:
            steps.append(
                labelling.assign(labels, request=body.request, since=body.since, wait=False)
            )
        if body.skipped:
            steps.append(labelling.skip(body.skipped, request=f"{body.request} skip", wait=False))
        return json_response(200, steps=steps)

    @routes.post("/undo")
    def undo(body: bodies.Undo) -> Response:
        for step in reversed(body.steps):
            labelling.undo(step, wait=False)
        return json_response(200, step=labelling.step)

    @routes.post("/add-class")
    def add_class(body: bodies.NewClass) -> Response:
        return json_response(200, steps=[labelling.add_class(body.name, wait=False)])

    @routes.post("/rename-class")
    def rename_class(body: bodies.ClassChange) -> Response:
        step = labelling.rename_class(body.source, body.target, wait=False)
        return json_response(200, steps=[step])

    @routes.post("/merge-classes")
    def merge_classes(body: bodies.ClassChange) -> Response:
        step = labelling.merge_classes(body.source, body.target, wait=False)
        return json_response(200, steps=[step])

    return routes


def _jobs(jobs: Jobs) -> APIRouter:
    routes = APIRouter()

    @routes.post("/train")
    def train(body: bodies.Train) -> Response:
        jobs.start("train", budget=body.budget)
        return json_response(200, **jobs.state())

    @routes.post("/sort")
    def sort(body: bodies.Sort) -> Response:
        jobs.start("sort", **body.model_dump())
        return json_response(200, **jobs.state())

    @routes.post("/cancel")
    def cancel() -> Response:
        jobs.cancel()
        return json_response(200, **jobs.state())

    return routes


async def _user_error(_: Request, error: FieldmarkError) -> Response:
    if isinstance(error, ConflictError):
        return json_response(409, error=str(error), photos=error.photos)
    return json_response(400, error=str(error))


async def _refusal(_: Request, error: HTTPException) -> Response:
    return json_response(error.status_code, error=error.detail)


async def _bad_request(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    return json_response(400, error=f"{'.'.join(map(str, first['loc']))}: {first['msg']}.")
