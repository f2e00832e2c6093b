import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from fieldmark import Box, FieldmarkError, PhotoRef
from fieldmark.web import thumbnails
from fieldmark.web.thumbnails import Thumbnails
from tests.photo_sets import snapshot

RED, BLUE = (200, 30, 30), (30, 30, 200)
BOX = Box(300, 100, 500, 200)


def picture():
    """Blue, 600 x 400, with BOX in red."""
    image = Image.new("RGB", (600, 400), BLUE)
    image.paste(RED, tuple(BOX))
    return image


def shown(photo, side, whole=False):
    return Image.open(io.BytesIO(Thumbnails().jpeg(photo, side, whole)))


def is_near(image, place, colour):
    return np.abs(np.subtract(image.getpixel(place), colour)).max() < 70


@pytest.mark.parametrize("suffix", "jpg png gif bmp ppm webp tif avif jp2 heic".split())  # noqa: SIM905
def test_every_format_is_shown_and_only_read(suffix, tmp_path):
    path, small = tmp_path / f"photo.{suffix}", picture().resize((120, 80))
    (pillow_heif.from_pillow(small) if suffix == "heic" else small).save(path)
    before = snapshot(tmp_path)
    image = shown(PhotoRef(path), 60)
    assert (image.format, image.size) == ("JPEG", (60, 40))
    assert is_near(image, (40, 15), RED)
    assert is_near(image, (10, 30), BLUE)
    assert shown(PhotoRef(path), 999).size == (120, 80)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("turned", [False, True])
def test_a_box_is_cut_from_the_upright_photo_or_drawn_on_it(turned, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6 if turned else 1, ExifTags.Base.Artist: "private"})
    picture().rotate(90 * turned, expand=True).save(path := tmp_path / "photo.jpg", exif=exif)
    crop, whole = shown(PhotoRef(path, BOX), 110), shown(PhotoRef(path, BOX), 300, whole=True)
    assert (crop.size, whole.size) == ((110, 55), (300, 200))
    assert all(is_near(crop, place, RED) for place in ((10, 8), (100, 47)))
    assert is_near(whole, (200, 75), RED)
    assert all(whole.convert("L").getpixel(place) > 180 for place in ((150, 75), (200, 100)))
    assert not crop.getexif()


def test_any_shape_fits_the_side(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        size, side = [rng.choice((1, 7, 90, 1500)) for _ in range(2)], rng.randint(8, 200)
        Image.new("RGB", size).save(path := tmp_path / "photo.jpg")
        for box, whole in ((None, False), (Box(-5, -5, 2000, 2000), rng.random() < 0.5)):
            assert max(shown(PhotoRef(path, box), side, whole).size) == min(side, max(size))


def test_what_cannot_be_shown_is_refused(tmp_path):
    (tmp_path / "broken.jpg").write_text("not a photo")
    picture().save(tmp_path / "good.jpg")
    for photo, message in [
        (PhotoRef(tmp_path / "broken.jpg"), "not a photo"),
        (PhotoRef(tmp_path / "absent.jpg"), "no such file"),
        (PhotoRef(tmp_path / "good.jpg", Box(700, 0, 800, 50)), "covers none"),
    ]:
        with pytest.raises(FieldmarkError, match=message):
            shown(photo, 60)


def test_the_cache_is_bounded_and_follows_the_file(tmp_path, monkeypatch):
    decoded, decode = [], thumbnails.decode
    monkeypatch.setattr(thumbnails, "decode", lambda *given: decoded.append(1) or decode(*given))
    picture().save(path := tmp_path / "photo.jpg")
    photo, cache = PhotoRef(path), Thumbnails(max_bytes=10_000)
    assert cache.jpeg(photo, 60) == cache.jpeg(photo, 60)
    assert len(decoded) == 1
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(cache.jpeg, [photo] * 60, [*range(61, 91)] * 2))
    assert 5_000 < sum(map(len, cache._cache.values())) <= 10_000
    cache.jpeg(photo, 60)
    Image.new("RGB", (60, 60)).save(path)
    assert Image.open(io.BytesIO(cache.jpeg(photo, 60))).size == (60, 60)
