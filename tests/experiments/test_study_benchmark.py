import json
from argparse import Namespace
from pathlib import Path

import pytest

from benchmarks import results
from benchmarks.study import parts, released
from benchmarks.study.parts import cells_on_two_sets
from benchmarks.study.running import Part, read_record
from tests.study_sets import write_close_set


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Gives the command's arguments, with another WORK at each call."""
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    write_close_set(tmp_path / "birds/CUB_200_2011")
    write_close_set(tmp_path / "aircraft", [("train", 10), ("test", 4)])
    write_close_set(tmp_path / "waterbirds", [("test", 3)])
    usual = {"data": tmp_path, "name": "study", "seeds": 1, "trials": None, "ray": None}
    usual |= {"resume": True, "report": False, "dry_run": False}
    folders = (tmp_path / f"work-{number}" for number in range(9))
    return lambda **more: Namespace(work=next(folders), **usual | more)


def record():
    return json.loads((results.FOLDER / "study.json").read_bytes())


def test_a_part_goes_on_from_its_record_alone(arguments, tiny, trainings):
    def run(given, **own):
        trainings.clear()
        part = Part(given, "", {"epochs": 2})
        arms = {"ce": {"method": "ce", **part.tune("ce", tiny["cnn"], 1), **own}}
        part.judge(cells_on_two_sets(given, arms, tiny["cnn"]))
        return [each.get("seed") for each in trainings], record()

    seeds, first = run(arguments())
    assert seeds == [None, 0, 0]  # a trial, and a run on each set
    seeds, second = run(arguments(seeds=2))
    assert seeds == [1, 1]
    assert second["cells"][:2] == first["cells"]
    assert second["trials"] == first["trials"]
    assert second["finished"] == [4, 4]
    seeds, third = run(arguments(seeds=2))
    assert (seeds, third["cells"]) == ([], second["cells"])
    assert run(arguments(), weight_decay=0.5)[0] == [0, 0]  # other settings make another run
    assert run(arguments(resume=False), weight_decay=0.5)[0] == [None, 0, 0]
    finished = record()
    Part(arguments(resume=False), "", {"epochs": 2}).tune("ce", tiny["cnn"], 1)
    assert record() == finished  # a new tuning alone replaces no results
    with pytest.raises(SystemExit, match="other settings"):
        Part(arguments(), "", {"epochs": 3})


def test_validation_scores_go_on_from_the_record_and_test_nothing(arguments, tiny, trainings):
    settings = tiny["cnn"] | {"score_test": False}
    for seeds, has_gain in ((1, False), (2, True)):
        trainings.clear()
        given = arguments(seeds=seeds)
        cells = cells_on_two_sets(given, {"ce": {"method": "ce"}}, settings)
        Part(given, "", {}).validate(cells, [("ce", "ce")])
        assert [each["seed"] for each in trainings] == [seeds - 1] * 2
        assert (record()["gains"]["ce over ce"] is not None) == has_gain
    metrics = json.loads((given.work / "study/ce-birds-1/metrics.json").read_bytes())
    hits = record()["val_hits"]["ce"]["birds"]["1"]
    assert hits.count("1") / len(hits) == pytest.approx(metrics["val"]["top1"])
    assert metrics["test"] is None


def test_retuned_ce_has_its_own_birds_and_the_long_aircraft(
    arguments, tiny, trainings, monkeypatch
):
    monkeypatch.setattr(parts, "LONG_METHODS", ("ce", "protoreg-lp"))
    more = {"seeds": 2, "trials": 1, "set": tiny["cnn"] | {"steps_per_epoch": 2}}
    with pytest.raises(SystemExit, match="`long` first"):
        parts.retuned(arguments(**more))
    parts.long(arguments(**more))
    trainings.clear()
    parts.retuned(arguments(**more))
    assert [Path(each["data"]).name for each in trainings] == ["CUB_200_2011"] * 3

    long, retuned = read_record("study-long"), read_record("study-retuned")
    top1 = {(row["arm"], row["dataset"]): row["mean"] for row in long["rows"] + retuned["rows"]}
    ours = top1["protoreg-lp", "birds"] + top1["protoreg-lp", "aircraft"]
    theirs = top1["ce-retuned", "birds"] + top1["ce", "aircraft"]
    assert retuned["claims"][0]["difference"] == pytest.approx((ours - theirs) / 2, abs=1e-3)


@pytest.mark.parametrize(
    ("network", "expected"),
    [((2048, 224, 64), (2048, 224, 7, 64, 30, 250)), ((368, 128, 32), (368, 128, 4, 32, 5, 45))],
)
def test_released_code_gets_the_sizes_of_the_network(tmp_path, monkeypatch, network, expected):
    monkeypatch.setattr(released, "load", lambda checkout: None)
    source = "SIZES = 2048, 224, 7, 64, 30, 250\nOTHERS = 0.07, 9, 32, 40, '224'\n"
    (tmp_path / released.MARKER).write_text(source)
    module = released.import_resized(tmp_path, *network)
    assert expected == module.SIZES
    assert module.OTHERS == (0.07, 9, 32, 40, "224")
