"""`reproduce --dry-run` and `--list`, before any download."""

import json
import shutil
import sys

import pytest

import fieldmark
from fieldmark.cli.main import main
from fieldmark.experiments.reproduction.paper_table import load_table, table_names
from fieldmark.experiments.reproduction.preview import describe_plan, list_tables


def dry_run(table, *places, **settings):
    return fieldmark.reproduce(table, *places, dry_run=True, **settings)


@pytest.mark.parametrize("name", [name for name in table_names() if "-table-" in name])
def test_a_table_is_described_without_data(name):
    plan = load_table(name)
    first = plan.entries[0]
    report = dry_run(name, only=first.row.split(", "))
    assert report["estimate"] is None
    assert report["published"][0]["printed"] == first.published
    assert report["downloads"]
    assert all(each["source"] and each["path"] is None for each in report["downloads"])
    assert first.published in describe_plan(json.loads(json.dumps(report)))


def test_the_protocol_is_what_would_be_trained():
    report = dry_run("concept-tuning-table-5", only="ce", scale=0.5, seeds=2, batch_size=24)
    cub, cars = (report["protocol"][data] for data in ("cub", "cars"))
    assert (cub["epochs"], cub["schedule"], cub["batch_size"]) == ([25], ["step"], [24])
    assert (cars["epochs"], cars["lr"], cars["milestones"]) == ([10], [0.01], [None])
    assert "moco-v2" in cub["backbone"]
    assert "weights/moco_v2_800ep_pretrain.pth.tar" in [d["name"] for d in report["downloads"]]
    assert report["hub_weights"] == []
    assert report["trainings"] == 2 * len(load_table(report["plan"]).narrowed(["ce"]).runs)


def test_a_root_that_lacks_a_set_shows_which_and_nothing_is_written(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "data/aircraft")
    only = ["aircraft,cub", "ce", "15%"]
    report = dry_run("protoreg-1", tmp_path / "data", tmp_path / "out", only=only)
    found = {each["name"]: each["path"] for each in report["downloads"]}
    assert found == {"FGVC-Aircraft": str(tmp_path / "data/aircraft"), "CUB-200-2011": None}
    assert report["hub_weights"] == ["resnet50.tv_in1k"]
    assert [figure["published"] for figure in report["published"]] == [0.2391, 0.4516]
    assert dry_run("protoreg-1", tmp_path / "not yet", only=only)["estimate"] is None
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_departures_about_other_weights_and_sets_are_left_out():
    usual = " ".join(dry_run("protoreg-1", only=["cub", "ce"])["departures"])
    other = dry_run("protoreg-1", only=["aircraft", "ce"], backbone="resnet18.a1_in1k")
    for words in ("V1 weights", "NABirds"):
        assert words in usual
        assert words not in " ".join(other["departures"])


def test_the_command_needs_only_the_tables_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fieldmark", "reproduce", "protoreg-4", "--dry-run"])
    with pytest.raises(SystemExit) as stopped:
        main()
    out = capsys.readouterr().out
    assert not stopped.value.code
    for words in ("protoreg-paper", "66.01", "Departure 1", "fgvc-aircraft", "--data-root"):
        assert words in out
    with pytest.raises(fieldmark.FieldmarkError, match="Give --data-root and --out"):
        fieldmark.reproduce("protoreg-4")


def test_the_list_names_every_tables_sets():
    sets = {table["name"]: table["data"] for table in list_tables()}
    assert all(sets.values())
    assert sets["protoreg-table-2"] == ["cub", "waterbirds"]
