"""What the full report is made of. templates/sections.html lays it out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from PIL import Image

from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger
from fieldmark.reporting import figures
from fieldmark.reporting.pages import THUMBNAIL_SIDE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STRIP = 6  # photos


class Chart(NamedTuple):
    name: str
    figure: "Figure"
    standalone: Callable[[], "Figure"] | None = None  # for a file, where it needs more than a page


class Tile(NamedTuple):
    image: Image.Image | None
    file: str
    caption: str
    tone: str = ""  # "good" or "bad"

    @classmethod
    def of(cls, photo: Path, caption: str, tone: str = "") -> "Tile":
        try:
            return cls.drawn(decode(photo, THUMBNAIL_SIDE), photo, caption, tone)
        except UnreadablePhoto:
            return cls(None, photo.name, caption, tone)

    @classmethod
    def drawn(cls, image: Image.Image, photo: Path, caption: str, tone: str = "") -> "Tile":
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        return cls(image, photo.name, caption, tone)


@dataclass(frozen=True)
class Note:
    kind: ClassVar = "note"
    text: str


@dataclass(frozen=True)
class Table:
    """The first column holds names."""

    kind: ClassVar = "table"
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    style: str = "num"  # of the other columns; "name" for text


@dataclass(frozen=True)
class Charts:
    kind: ClassVar = "charts"
    charts: Sequence[Chart]
    key: Sequence[tuple[str, str, str]] = ()  # colour, symbol, name


@dataclass(frozen=True)
class Sheet:
    """Strips of photos, each under a title that may be empty."""

    kind: ClassVar = "sheet"
    name: str
    strips: Sequence[tuple[str, Sequence[Tile]]]

    def figure(self) -> "Figure":
        width, height = 1 / STRIP, 1 / len(self.strips)  # of a cell, as shares of the figure
        with figures.drawing(1.6 * STRIP, 2.1 * len(self.strips)) as figure:
            figure.set_layout_engine("none")
            for row, (title, tiles) in enumerate(self.strips):
                top = 1 - row * height
                figure.text(0.03 * width, top - 0.1 * height, figures.label(title, 120))
                for column, tile in enumerate(tiles):
                    left, bottom = (column + 0.03) * width, top - 0.72 * height
                    if tile.image:
                        axes = figure.add_axes((left, bottom, 0.94 * width, 0.58 * height))
                        axes.set_anchor("SW")
                        axes.set_axis_off()
                        axes.imshow(tile.image, interpolation="none")
                    caption = "\n".join(figures.label(line) for line in tile.caption.splitlines())
                    colour = figures.COLOURS[1] if tile.tone == "bad" else "black"
                    figure.text(left, bottom - 0.02 * height, caption, va="top", size=7, c=colour)
        return figure


@dataclass
class Section:
    title: str
    intro: str
    blocks: list[Note | Table | Charts | Sheet] = field(default_factory=list)

    def add(self, block: Note | Table | Charts | Sheet) -> None:
        self.blocks.append(block)

    @contextmanager
    def trying(self, subject: str) -> Iterator[None]:
        """An analysis that lacks its photos, weights or extra leaves a note, and the rest go on."""
        try:
            yield
        except FieldmarkError as error:
            note = Note(f"Left out: {subject}. {error}")
            if note not in self.blocks:
                logger.info(note.text)
                self.add(note)
