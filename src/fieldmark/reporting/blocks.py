"""The blocks that a page's sections are made of. templates/sections.html lays them out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.figure import Figure
from PIL import Image

from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger
from fieldmark.reporting.html import thumbnail
from fieldmark.reporting.plot_style import COLOURS, drawing, inline, label
from fieldmark.reporting.tables import Table

STRIP = 6  # photos in a row


class Chart(NamedTuple):
    name: str
    figure: Figure
    standalone: Callable[[], Figure] | None = None  # draws it for a file, with a legend of its own

    def svg(self) -> Markup:
        return inline(self.figure, self.name)


class Charts(NamedTuple):
    charts: Sequence[Chart]
    key: Sequence[tuple[str, str, str]] = ()  # a shared legend: colour, symbol, name


class Tile(NamedTuple):
    image: Image.Image | None
    file: str
    caption: str
    tone: str = ""  # "good" or "bad"

    @classmethod
    def of(cls, photo: Path, caption: str, tone: str = "") -> "Tile":
        return cls(thumbnail(photo), photo.name, caption, tone)


class Sheet(NamedTuple):
    """Rows of photos, each under a title that may be empty."""

    name: str
    strips: Sequence[tuple[str, Sequence[Tile]]]

    def figure(self) -> Figure:
        width, height = 1 / STRIP, 1 / len(self.strips)  # of a cell, as shares of the figure
        with drawing(1.6 * STRIP, 2.1 * len(self.strips), constrained=False) as figure:
            for row, (title, tiles) in enumerate(self.strips):
                top = 1 - row * height
                figure.text(0.03 * width, top - 0.1 * height, label(title, 120))
                for column, tile in enumerate(tiles):
                    left, bottom = (column + 0.03) * width, top - 0.72 * height
                    if tile.image:
                        axes = figure.add_axes((left, bottom, 0.94 * width, 0.58 * height))
                        axes.set_anchor("SW")
                        axes.set_axis_off()
                        axes.imshow(tile.image, interpolation="none")
                    caption = "\n".join(label(line) for line in tile.caption.splitlines())
                    colour = COLOURS[1] if tile.tone == "bad" else "black"
                    figure.text(left, bottom - 0.02 * height, caption, va="top", size=7, c=colour)
        return figure


@dataclass
class Section:
    """A heading and its blocks. A block that is text is shown as a note."""

    title: str
    intro: str
    blocks: list[str | Table | Charts | Sheet] = field(default_factory=list)

    def add(self, block: str | Table | Charts | Sheet) -> None:
        self.blocks.append(block)

    @contextmanager
    def note_failure(self, subject: str) -> Iterator[None]:
        """An analysis that lacks its photos, weights or extra leaves a note, and the rest go on."""
        try:
            yield
        except FieldmarkError as error:
            if (note := f"Left out: {subject}. {error}") not in self.blocks:
                logger.info(note)
                self.add(note)
