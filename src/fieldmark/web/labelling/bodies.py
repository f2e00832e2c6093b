"""What the page may send. Anything else is refused before it reaches the `Labelling`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_PHOTOS = 2000  # in one request or answer

Id = Annotated[int, Field(ge=0, lt=2**53)]  # JavaScript's integers end there
Ids = Annotated[list[Id], Field(max_length=MAX_PHOTOS)]
Count = Annotated[int, Field(ge=1, le=MAX_PHOTOS)]
Name = Annotated[str, Field(min_length=1, max_length=1000)]
Rate = Annotated[float, Field(gt=0, lt=1)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Listing(Body):
    count: Count = 24


class Page(Listing):
    label: Name | None = None
    exclude: Ids = []
    skipped: bool = False


class Similar(Listing):
    photo: Id


class Examples(Listing):
    label: Name | None  # None lists "none of these"
    near: Id | None = None


class Audit(Listing):
    max_error: Rate | None = None


class Plan(Body):
    max_error: Rate


class Likely(Body):
    photos: Annotated[list[Id], Field(max_length=100)]


class Answer(Body):
    photo: Id
    label: Name | None  # None is "none of these"


class Answers(Body):
    request: Annotated[str, Field(min_length=1, max_length=64)]  # the same for every retry
    since: Id | None = None  # the newest step when the page fetched these photos
    answers: Annotated[list[Answer], Field(max_length=MAX_PHOTOS)] = []
    skipped: Ids = []


class Undo(Body):
    steps: Annotated[list[Id], Field(min_length=1, max_length=2)]


class NewClass(Body):
    name: Name


class ClassChange(Body):
    source: Name
    target: Name


class Train(Body):
    budget: Annotated[str, Field(min_length=1, max_length=20)] = "10m"


class Sort(Body):
    link: bool = False
    max_error: Rate | None = None
