"""Drawn birds that look alike: only a small field mark tells the classes apart."""

import io

import numpy as np
from PIL import Image, ImageDraw

MARKS = ("eye-ring", "plain", "red-cap", "wing-bars", "yellow-bib")
_SIDE = 256


def draw_bird(mark: str, rng: np.random.Generator) -> bytes:
    """A JPEG. Plumage, background, size, place and pose vary; none of them tells the class."""

    def shade(red: int, green: int, blue: int, spread: int) -> tuple[int, ...]:
        return tuple((np.array([red, green, blue]) + rng.integers(-spread, spread, 3)).tolist())

    bird = Image.new("RGBA", (_SIDE, _SIDE))
    pen = ImageDraw.Draw(bird)
    plumage = shade(140, 115, 85, 20)
    wing = tuple(channel - 40 for channel in plumage)
    for leg in (112, 134):
        pen.line((leg, 175, leg + 4, 215), (60, 50, 40), 4)
    pen.polygon((75, 125, 14, 105, 20, 135, 75, 160), wing)
    pen.ellipse((55, 98, 190, 188), plumage)
    pen.polygon((205, 82, 238, 96, 205, 104), (60, 55, 50))
    pen.ellipse((145, 58, 212, 125), plumage)
    pen.ellipse((70, 116, 155, 162), wing)
    if mark == "eye-ring":
        pen.ellipse((174, 74, 202, 102), "white")
    elif mark == "red-cap":
        pen.chord((145, 58, 212, 125), 200, 340, (205, 35, 30))
    elif mark == "wing-bars":
        for bar in (102, 124):
            pen.line((bar + 6, 120, bar - 6, 158), "white", 7)
    elif mark == "yellow-bib":
        pen.ellipse((162, 110, 196, 150), (240, 210, 50))
    pen.ellipse((182, 82, 194, 94), "black")

    picture = Image.new("RGB", (_SIDE, _SIDE), shade(160, 190, 170, 40))
    pen = ImageDraw.Draw(picture)
    for x, y in rng.integers(-20, _SIDE, (14, 2)).tolist():
        pen.ellipse((x, y, x + 50, y + 24), shade(100, 150, 100, 35))
    side = int(rng.integers(200, _SIDE))
    bird = bird.rotate(rng.uniform(-20, 20), Image.Resampling.BICUBIC).resize((side, side))
    if rng.random() < 0.5:
        bird = bird.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    left, top = rng.integers(0, _SIDE - side + 1, 2).tolist()
    picture.paste(bird, (left, top), bird)
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=92)
    return encoded.getvalue()
