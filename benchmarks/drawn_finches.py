"""Made-up finches for the README's picture, which may hold nobody's photos."""

from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageOps

SPECIES = (
    "Red-capped finch",
    "Red-cheeked finch",
    "Red-throated finch",
    "Golden-capped finch",
    "Golden-throated finch",
    "Masked finch",
    "Spectacled finch",
    "Plain finch",
)
_SKIES = ("#cfe3ee", "#cde2c1", "#f0d3a4", "#c9dfd8", "#e9c9c0", "#d9dff0", "#b9d3c0", "#dfe0a8")
_LEAVES = ("#8fb58a", "#6f9f7c", "#a9c08a", "#d2a866")
_PLUMAGES = (
    ("#94765a", "#5f4a38", "#f3e7d3"),
    ("#7f8590", "#4d525c", "#f0efe9"),
    ("#8a8a5c", "#56583a", "#f2eed2"),
)
_RED, _GOLD, _DARK = "#d6402f", "#f2b92e", "#2b2724"
# Outlines on a canvas of 400 x 300. A point that is given twice makes a corner.
_BODY = [(262, 52), (292, 84), (288, 125), (278, 180), (222, 220), (160, 204), (118, 190),
         (118, 190), (160, 140), (208, 102), (222, 60)]  # fmt: skip
_BELLY = [(310, 100), (300, 200), (220, 240), (130, 205), (200, 175), (250, 135), (262, 104)]
_WING = [(238, 112), (244, 160), (190, 190), (122, 186), (122, 186), (170, 138), (205, 112)]
_MARKS = {
    "capped": [(215, 40), (300, 30), (296, 78), (262, 70), (226, 84), (205, 80)],
    "cheeked": [(240, 88), (266, 92), (268, 116), (240, 118), (228, 100)],
    "throated": [(300, 90), (305, 160), (268, 165), (254, 130), (268, 100)],
    "Masked": [(300, 72), (298, 100), (258, 98), (226, 96), (226, 96), (250, 72)],
}
_SCALE = 2  # drawn large and reduced, for smooth edges


def draw_finch(species: str, rng: np.random.Generator) -> Image.Image:
    """Plumage, background, size and pose vary; only the mark on the head tells the species."""
    picture = Image.new("RGB", (400 * _SCALE, 300 * _SCALE), str(rng.choice(_SKIES)))
    pen, leaf = ImageDraw.Draw(picture, "RGBA"), str(rng.choice(_LEAVES))
    for x, y, radius in (rng.uniform((0, 0, 40), (400, 300, 90), (2, 3)) * _SCALE).tolist():
        pen.circle((x, y), radius, "#ffffff40")
    bird = _perched(species, leaf, rng)
    zoom, shift = rng.uniform(0.86, 1.1), rng.uniform(-14, 14, 2) * _SCALE
    bird = bird.rotate(rng.uniform(-12, 12), Image.Resampling.BICUBIC, translate=tuple(shift))
    bird = ImageOps.scale(bird, zoom)
    picture.paste(
        bird, ((picture.width - bird.width) // 2, (picture.height - bird.height) // 2), bird
    )
    return (ImageOps.mirror(picture) if rng.random() < 0.5 else picture).reduce(2)


def _perched(species: str, leaf: str, rng: np.random.Generator) -> Image.Image:
    margin = 70  # the branch must reach the edges however the bird is turned
    size = ((400 + 2 * margin) * _SCALE, (300 + 2 * margin) * _SCALE)
    layer, body, outline = Image.new("RGBA", size), Image.new("RGBA", size), Image.new("L", size)
    back, wing, belly = _PLUMAGES[rng.integers(len(_PLUMAGES))]

    def shape(image: Image.Image, points: list, colour: str, rounds: int = 4) -> None:
        corners = (np.array(points, float) + margin) * _SCALE
        for _ in range(rounds):  # Chaikin's corner cutting
            pairs = pairwise([*corners, corners[0]])
            corners = np.array([p for a, b in pairs for p in ((3 * a + b) / 4, (a + 3 * b) / 4)])
        ImageDraw.Draw(image).polygon(corners.ravel().tolist(), colour)

    def dot(x: float, y: float, radius: float, colour: str) -> None:
        centre = ((x + margin) * _SCALE, (y + margin) * _SCALE)
        ImageDraw.Draw(layer).circle(centre, radius * _SCALE, colour)

    for x in rng.uniform(0, 400, 7):
        base, turn = np.array([x, 252 - x / 25]), rng.uniform(0, 2 * np.pi)
        along = rng.uniform(45, 70) * np.array([np.cos(turn), np.sin(turn)])
        middle, across = base + along / 2, along[::-1] * (0.3, -0.3)
        tip = base + along
        shape(layer, [base, base, middle + across, tip, tip, middle - across], leaf)
    shape(layer, [(-100, 249), (500, 228), (500, 236), (-100, 264)], "#7b6248", 0)
    for x in (204, 226):
        shape(layer, [(x - 6, 200), (x - 2, 200), (x + 8, 244), (x + 4, 244)], _DARK, 0)
    drop = rng.uniform(-22, 16)
    shape(
        layer,
        [(150, 165), (52, 200 + drop), (68, 208 + drop), (60, 220 + drop), (160, 198)],
        wing,
        0,
    )
    shape(layer, [(282, 78), (314, 92), (284, 103)], "#d99a4e", 0)
    body.paste(back, (0, 0, *size))
    shape(body, _BELLY, belly)
    for mark, points in _MARKS.items():
        if mark in species:
            shape(body, points, _RED if "Red" in species else _GOLD if "Gold" in species else _DARK)
    shape(outline, _BODY, "white")
    layer.paste(body, mask=outline)
    shape(layer, _WING, wing)
    for x in (186, 204):
        shape(layer, [(x, 134), (x + 7, 130), (x + 14, 168), (x + 8, 172)], belly, 2)
    dot(264, 84, 11 if "Spectacled" in species else 6.5, "white")
    dot(264, 84, 5.5, _DARK)
    dot(266, 82, 1.6, "white")
    return layer
