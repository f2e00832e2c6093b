"""Decoded pixels against values worked out without Pillow's readers."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fieldmark.data.files import walk
from fieldmark.data.photos import decode

COLOURS = np.random.default_rng(0).random((6, 5, 3))


def assert_shows(path, expected, tolerance=1):
    pixels = np.asarray(decode(path))
    assert np.abs(pixels - np.broadcast_to(expected, pixels.shape)).max() <= tolerance, path.name


def deep_png(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    height, width, channels = values.shape
    header = struct.pack(">IIBBxxx", width, height, 16, {3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def deep_tiff(values, order, deflate, planar):
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [plane.astype(f"{order}u2").tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    lengths = list(map(len, strips))
    tags = {256: [values.shape[1]], 257: [values.shape[0]], 258: [16] * 3, 259: [1 + 7 * deflate]}
    tags |= {262: [2], 273: np.cumsum([8, *lengths[:-1]]).tolist(), 277: [3], 279: lengths}
    tags |= {284: [1 + planar]}
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        content = struct.pack(f"{order}{len(numbers)}H", *numbers).ljust(4, b"\0")
        if len(numbers) > 2:
            content, body = struct.pack(f"{order}I", 8 + len(body)), body + content
        entries += struct.pack(f"{order}HHI", tag, 3, len(numbers)) + content
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("alpha", [None, 0.4])
def test_deep_colour_png(tmp_path, white, alpha):
    values, expected = COLOURS * white, COLOURS * 255
    if alpha:
        values = np.dstack([values, np.full((6, 5), alpha * 65535)])
        expected = alpha * expected + (1 - alpha) * 255
    (tmp_path / "a.png").write_bytes(deep_png(values.round()))
    assert_shows(tmp_path / "a.png", expected)


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("deflate", "planar"), [(False, False), (True, False), (False, True)])
def test_deep_colour_tiff(tmp_path, white, order, deflate, planar):
    (tmp_path / "a.tif").write_bytes(deep_tiff((COLOURS * white).round(), order, deflate, planar))
    assert_shows(tmp_path / "a.tif", COLOURS * 255)


@pytest.mark.parametrize("hot", [4095, 4096, 65535])
def test_a_hot_pixel_leaves_deep_colour_as_bright(tmp_path, hot):
    values, expected = COLOURS * 4095, COLOURS * 255
    values[0, 0], expected[0, 0] = hot, 255
    (tmp_path / "a.png").write_bytes(deep_png(values.round()))
    assert_shows(tmp_path / "a.png", expected)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_dark_photo_of_8_bits_stays_dark(tmp_path, kind):
    dark = (COLOURS * 15).astype(np.uint8)
    Image.fromarray(dark).save(tmp_path / "a.png", kind)
    assert_shows(tmp_path / "a.png", dark.astype(int), 0)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_kinds_of_jpeg(tmp_path, mode, progressive):
    ink = {"L": 90, "RGB": (255, 55, 155), "CMYK": (0, 200, 100, 0)}[mode]
    Image.new(mode, (16, 16), ink).save(tmp_path / "A.JPG", progressive=progressive, quality=95)
    assert_shows(tmp_path / "A.JPG", 90 if mode == "L" else (255, 55, 155), 2)


def png_on_white(content):
    """A PNG without interlacing, read as the specification says. Gamma is not applied."""
    chunks, at = {}, 8
    while at < len(content):
        size, name = struct.unpack_from(">I4s", content, at)
        chunks[name] = chunks.get(name, b"") + content[at + 8 : at + 8 + size]
        at += size + 12
    width, height, depth, kind = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    step = max(1, channels * depth // 8)
    filtered = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, -1)
    lines = [[0] * (step + filtered.shape[1] - 1)]
    for method, *differences in filtered.tolist():
        line = [0] * step
        for x, difference in enumerate(differences):
            left, up, corner = line[x], lines[-1][x + step], lines[-1][x]
            near = (left, up, corner)
            paeth = near[np.abs(left + up - corner - np.array(near)).argmin()]
            line.append((difference + (0, left, up, (left + up) // 2, paeth)[method]) % 256)
        lines.append(line)
    bits = np.unpackbits(np.array(lines, np.uint8)[1:, step:], axis=1)
    values = bits.reshape(height, width, channels, depth) @ 2 ** np.arange(depth)[::-1]

    colour, alpha, clear = values / (2**depth - 1), 1, chunks.get(b"tRNS", b"")
    if kind == 3:
        colour = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[values[..., 0]] / 255
        alpha = np.frombuffer(clear.ljust(256, b"\xff"), np.uint8)[values] / 255
    elif kind in (4, 6):
        colour, alpha = colour[..., :-1], colour[..., -1:]
    elif clear:
        alpha = (values != np.frombuffer(clear, ">u2")).any(2, keepdims=True)
    return 255 * (alpha * colour + 1 - alpha)


def test_public_png_suite(public_data):
    paths = sorted((public_data / "formats/png").glob("*.png"))
    assert len(paths) >= 24
    for path in paths:
        assert_shows(path, png_on_white(path.read_bytes()), 2)


@pytest.mark.parametrize(
    ("name", "offset", "side", "white"),
    [("12in16bit.tif", 8, 100, 255), ("16bit.cropped.tif", 110, 64, 4095)],
)
def test_public_deep_grey(public_data, name, offset, side, white):
    path = public_data / "formats/pillow" / name
    values = np.frombuffer(path.read_bytes(), "<u2", side * side, offset).reshape(side, side, 1)
    assert_shows(path, values / white * 255, 0.5)


@pytest.mark.parametrize(
    ("name", "corners"),
    [
        (
            "RGB_10__128x128.heif",
            [[(0, 0, 255), (255, 0, 0)], [(0, 255, 255), (255, 255, 0)]],
        ),
        (
            "RGBA_8__128x128.heif",
            [[(0, 0, 255), (255, 255, 255)], [(255, 0, 0), (255, 255, 255)]],
        ),
        ("xmp.webp", [[(0, 0, 0)] * 2] * 2),
    ],
)
def test_public_gradients(public_data, name, corners):
    pytest.importorskip("pillow_heif")
    pixels = np.asarray(decode(public_data / "formats/heif" / name), dtype=int)
    assert np.abs(pixels[np.ix_([0, -1], [0, -1])] - corners).max() < 12


def test_the_public_arrow_points_up(public_data):
    pytest.importorskip("pillow_heif")
    ink = np.asarray(decode(public_data / "formats/heif/arrow.heic", 300).convert("L")) < 70
    assert ink[:200].any(0).sum() > 1.5 * ink[220:].any(0).sum() > 0  # its head is the wide end


@pytest.mark.parametrize("name", ["iss634.gif", "sugarshack.mpo", "tiff_16bit_RGB.tiff"])
def test_public_files_give_their_first_frame_unchanged(public_data, name):
    path = public_data / "formats/pillow" / name
    with Image.open(path) as image:
        assert_shows(path, np.asarray(image.convert("RGB"), dtype=int), 0)


def test_every_public_format_is_listed_as_a_photo(public_data):
    folder = public_data / "formats"
    files = {p for p in folder.rglob("*") if p.is_file() and not p.name.startswith("LICENSE")}
    assert {folder / name for name in walk(folder)} == files
