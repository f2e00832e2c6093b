"""Runs, configs and studies from before the setting `duplicate_search` keep their splits."""

import json

import pytest

import fieldmark
from fieldmark.config.settings import DataConfig
from fieldmark.training.photos import read_photos
from tests.photo_sets import write_set
from tests.rig_photos import rig_photo


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pairs of different photos, each of which release 0.1.0 took for one picture."""
    folder = tmp_path_factory.mktemp("rig")
    for number in range(20):
        path = folder / "ab"[number // 10] / f"{number:02}.png"
        path.parent.mkdir(exist_ok=True)
        rig_photo(number % 2, background=number // 2).save(path)
    return folder


def as_released(config):
    lines = config.read_text().splitlines()
    lines.remove('duplicate_search = "thumbnail"')
    config.write_text("\n".join(lines))


def split_of(folder):
    return json.loads((folder / "split.json").read_text())


def test_the_released_groups_are_kept_but_not_called_copies(data, tmp_path):
    _, old = read_photos(DataConfig(data=str(data), duplicate_search="thumbnail"), tmp_path)
    firsts = [f"copies of {'ab'[n // 10]}/{n - n % 2:02}.png" for n in range(20)]
    assert [sample.group for sample in old.samples] == firsts
    assert ["need not be copies" in note for note in old.notes] == [True]
    _, new = read_photos(DataConfig(data=str(data)), tmp_path)
    assert ({sample.group for sample in new.samples}, new.notes) == ({None}, ())


def test_a_run_goes_on_and_is_repeated_with_its_groups(data, tiny, tmp_path, interrupt):
    out, settings, epochs = tmp_path / "run", tiny["cnn"] | {"method": "ce"}, []
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(data, out, duplicate_search="thumbnail", **settings)
    assert "duplicate_search" not in (out / "run.json").read_text()
    split = split_of(out)
    for _ in ("stopped", "finished"):
        as_released(out / "config.toml")
        fieldmark.train(data, out, on_epoch=epochs.append, **settings)
        assert (len(epochs), split_of(out)) == (1, split)

    fieldmark.train(out=tmp_path / "again", config=out / "config.toml")
    assert split_of(tmp_path / "again") == split
    anew = fieldmark.train(data, out, overwrite=True, **settings)
    assert anew.config["duplicate_search"] == "detail"
    assert split_of(out) != split


def test_a_study_keeps_its_cells(data, tiny, tmp_path):
    settings = tiny["cnn"] | {"methods": "probe", "seeds": 1}
    first = fieldmark.compare(data, tmp_path, duplicate_search="thumbnail", **settings)
    assert fieldmark.compare(data, tmp_path, dry_run=True, **settings)["finished"] == 0
    (tmp_path / "study.json").write_text('{"format": 2, "first_format": 2}')
    assert fieldmark.compare(data, tmp_path, **settings) == first  # which writes study.json anew
    assert fieldmark.compare(data, tmp_path, dry_run=True, **settings)["finished"] == 1


@pytest.mark.parametrize(("search", "grouped"), [("detail", 2), ("thumbnail", 0)])
def test_only_the_present_search_groups_versions_by_name(search, grouped, tmp_path):
    data = write_set(tmp_path / "data")
    (data / "train/red/1.png").rename(data / "train/red/0_aug1.png")
    _, dataset = read_photos(DataConfig(data=str(data), duplicate_search=search), tmp_path / "run")
    assert sum("versions of" in str(sample.group) for sample in dataset.samples) == grouped
