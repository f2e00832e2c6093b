import csv
import json
import shutil
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import fieldmark
from fieldmark.cli.main import main
from fieldmark.config import run_config
from fieldmark.data.layouts import read_dataset
from fieldmark.errors import FieldmarkError
from fieldmark.experiments.reproduction.cells import table_cells
from fieldmark.experiments.reproduction.data_root import DataRoot
from fieldmark.experiments.reproduction.figures import figure_of, table_of
from fieldmark.experiments.reproduction.paper_table import load_table, read_toml, table_names
from fieldmark.experiments.results import CellResult
from fieldmark.experiments.study import Study
from fieldmark.models.loading import resolve_backbone
from fieldmark.models.names import canonical_architecture
from tests import benchmark_sets as sets
from tests.study_sets import write_close_set

pytestmark = pytest.mark.xdist_group("reproduce")

# To keep this quick, the largest plans run at one rate or in part. Every cell's settings are
# checked all the same, and Table 2 runs at all four rates.
SMALLER = {
    "protoreg-table-1": {"rate": 1},
    "protoreg-table-7": {"rate": 1},
    "protoreg-figure-5": {"only": "aggr_weight=10"},
    "protoreg-figure-7": {"only": ["100%", "aggr_weight=10"]},
    "protoreg-figure-8": {"only": ["15%", "aggr_weight=10"]},
    "protoreg-figure-9": {"only": ["15%", "aggr_weight=10"]},
    "concept-tuning-figure-4": {"only": "cub"},
    "concept-tuning-figure-5": {"only": "cub"},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for write in sets.WRITERS.values():
        write(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIELDMARK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def small(tiny):
    return {key: value for key, value in tiny["cnn"].items() if key != "epochs"} | {"scale": 1e-5}


@pytest.fixture(scope="module")
def reproduced(root, study, small):
    """All plans share one folder, and so their equal trainings."""

    def run(name, **changes):
        has_probe = any("lp" in training.method for training in load_table(name).runs)
        settings = small | ({"probe_epochs": 1} if has_probe else {}) | SMALLER.get(name, {})
        return fieldmark.reproduce(name, root, study, quiet=True, **settings | changes)

    return run


@pytest.fixture
def stand_in_weights(root, monkeypatch):
    """Files with the names of the papers' weights, which are resolved without being read."""
    (root / "weights").mkdir(exist_ok=True)
    for name, weights in read_toml("papers")["weights"].items():
        (root / "weights" / weights["file"]).write_text(name)

    def unread(name, *, pretrained, **more):
        return resolve_backbone(name, pretrained=False, **more)

    monkeypatch.setattr(run_config, "resolve_backbone", unread)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, **settings):
        flags = [f"--set={key}={value}" for key, value in settings.items() if key != "scale"]
        monkeypatch.setattr(sys, "argv", ["fieldmark", "reproduce", *map(str, arguments), *flags])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return run


def by_place(report):
    return {(figure["row"], figure["column"]): figure for figure in report["figures"]}


def cells_of(name, root, scale=1.0, trials=0, **overrides):
    plan = load_table(name)
    found = DataRoot(plan, root, needs_weights=False)
    return table_cells(plan, found, overrides, scale=scale, seeds=1, trials=trials)


def settings_of(name, root, data, method, **changes):
    cells = cells_of(name, root, **changes)
    cell = next(c for (t, _), c in cells.items() if (t.data, t.method) == (data, method))
    return cell.config.settings() | asdict(cell.config.options)


@pytest.mark.parametrize("name", table_names())
def test_every_plan_runs_on_tiny_sets_in_the_official_layouts(name, reproduced, study):
    report = reproduced(name)
    for figure in report["figures"]:
        if name == "concept-tuning-table-5" and "co-tuning" in figure["row"]:
            assert figure["state"] == "not run"
        elif figure["measure"].startswith("drop") and figure["state"] == "undefined":
            base = "CUB" if figure["measure"] == "drop" else "validation"
            assert by_place(report)[figure["row"], base]["ours"] == 0  # after one epoch, it can be
        else:
            assert (figure["state"], figure["problem"]) == ("done", None)
            assert np.isfinite(figure["ours"])
    departures = " ".join(report["departures"])
    assert all(words in departures for words in ("Scale 1e-05", "size=32", "is part of"))
    assert "official layout" not in departures
    assert json.loads((study / f"{name}.json").read_text()) == {"format": 1, **report}
    rows = list(csv.DictReader((study / f"{name}.csv").read_text("utf-8-sig").splitlines()))
    assert [row["printed"].lstrip("'") for row in rows] == [f["printed"] for f in report["figures"]]


@pytest.mark.parametrize("name", table_names())
def test_at_full_scale_every_training_of_a_plan_is_valid_and_differs(name, root, stand_in_weights):
    cells = cells_of(name, root).values()
    distinct = {cell.config.fingerprint(cell.dataset) for cell in cells}
    # Figures 4 and 5 come back to the defaults in each of their panels.
    repeats = {"concept-tuning-figure-4": 3, "concept-tuning-figure-5": 6}.get(name, 0)
    assert len(distinct) == len(cells) - repeats
    places = [(entry.row, entry.column) for entry in load_table(name).entries]
    assert len(set(places)) == len(places)


def test_the_self_supervised_architectures_exist():
    for weights in read_toml("papers")["weights"].values():
        assert canonical_architecture(weights["architecture"]) == weights["architecture"]


def test_published_figures_agree_with_those_derived_from_them():
    def rows(name):
        table = defaultdict(list)
        for entry in load_table(name).entries:
            table[entry.row].append(entry.published.partition(" ±")[0])
        return [list(map(float, row)) for row in table.values() if "diverged" not in row]

    for *four, mean in rows("concept-tuning-5"):
        assert fmean(four) == pytest.approx(mean, abs=0.025)  # one is printed 0.0225 off
    odd = [row for row in rows("protoreg-2") if abs(100 * (1 - row[1] / row[0]) - row[2]) > 1.1]
    assert odd == [[76.3, 65.2, 13]]  # so in the paper, and the plan says so
    for shares in rows("protoreg-13"):
        assert sum(shares) == pytest.approx(100, abs=0.02)


def test_concept_tunings_protocol_follows_the_data_set(root, stand_in_weights):
    birds = settings_of("concept-tuning-5", root, "cub", "concept-tuning")
    paper = {"epochs": 50, "steps_per_epoch": 500, "batch_size": 48, "weight_decay": 5e-4}
    paper |= {"schedule": "step", "milestones": (0.24, 0.48), "lr": 1e-3, "head_lr": 1e-2}
    paper |= {"val_fraction": 0, "crop_area": 0.2, "queue_init": "random", "contrast_ramp": 0}
    assert (paper | {"architecture": "moco-resnet50"}).items() <= birds.items()
    planes = settings_of("concept-tuning-5", root, "aircraft", "ce")
    assert (planes["epochs"], planes["schedule"], planes["lr"]) == (20, "cosine", 1e-2)
    assert Path(planes["data"]).name == "images_variant_trainval.txt"


def test_the_scale_shortens_and_options_reach_only_their_methods(root):
    cells = cells_of("protoreg-5", root, scale=0.1, aggr_weight=3).values()
    assert [cell.config.explicit["epochs"] for cell in cells] == [10, 20, 30, 40] * 2
    assert [cell.config.explicit.get("aggr_weight") for cell in cells] == [None] * 4 + [3] * 4
    short = settings_of("concept-tuning-3", root, "cub", "concept-tuning", scale=0.01)
    assert (short["epochs"], short["steps_per_epoch"], short["queue_init"]) == (1, 250, "empty")


def test_the_waterbirds_test_equals_evaluating_the_model_on_both_sets(reproduced, root, study):
    figures = by_place(reproduced("protoreg-table-2"))
    own, shifted, drop = (figures["protoreg, 30%", name] for name in ("CUB", "Waterbirds", "drop"))
    run = study / own["runs"][0]
    scores = [
        fieldmark.evaluate(run, root / folder, quiet=True)["top1"]
        for folder in ("CUB_200_2011", "waterbird_complete95_forest2water2")
    ]
    assert [own["ours"], shifted["ours"]] == pytest.approx(scores)
    assert drop["ours"] == pytest.approx(1 - scores[1] / scores[0])
    assert (own["published"], shifted["printed"], drop["published"]) == (0.675, "52.8", 0.22)
    assert fieldmark.Run(run).metrics["counts"] == {"train": 6, "val": 6, "test": 6}


def test_wins_are_counted_photo_by_photo(reproduced, root, study):
    figures = by_place(reproduced("protoreg-table-13"))
    birds = read_dataset(root / "waterbird_complete95_forest2water2")
    test = [sample for sample in birds.samples if sample.split == "test"]

    def right(run):
        answers = fieldmark.load(study / run).predict([birds.root / s.path for s in test])
        return np.array([a.label == s.label for a, s in zip(answers, test, strict=True)])

    ours, plain = map(right, figures["protoreg-lp, top-1", "both right"]["runs"])
    cases = {"only the method right": ours & ~plain, "only ce right": plain & ~ours}
    cases |= {"both right": ours & plain, "both wrong": ~ours & ~plain}
    for column, photos in cases.items():
        assert figures["protoreg-lp, top-1", column]["ours"] == pytest.approx(photos.mean())


def test_class_accuracy_is_that_of_the_named_classes(reproduced, study):
    figures = by_place(reproduced("protoreg-table-9"))
    for name in sets.VARIANTS[:4]:
        figure = figures[name, "ce top-5"]
        run = study / figure["runs"][0]
        outputs, number = load_file(run / "outputs.safetensors"), sets.VARIANTS.index(name)
        last = outputs["val.logits"][outputs["val.labels"] == number].argmin(1)  # of six classes
        assert figure["ours"] == (last != number).mean()
        gain = figures[name, "protoreg top-5"]["ours"] - figure["ours"]
        assert figures[name, "gain top-5"]["ours"] == gain


def test_a_mean_needs_every_seed_and_all_its_weights():
    plan = load_table("concept-tuning-5").narrowed(["cub", "ce"])
    keys = [(training, seed) for seed in (0, 1) for training in plan.runs]
    place = {"arm": "ce", "dataset": "cub", "amount": "all", "seed": 0, "method": "ce"}
    results = [CellResult(**place, run="r", test={"top1": n / 10}) for n in range(8)]

    def shown():
        figures = [
            figure_of(entry, dict(zip(keys, results, strict=True)), 2) for entry in plan.entries
        ]
        return table_of({"title": "", "seeds": 2, "departures": [], "figures": figures}).rows[0]

    # With two seeds 40 points apart, the margin is t(0.975, 1) = 12.706 times 20.
    assert shown()[1::4] == ["20.00 ± 254.12 (76.72 ± 0.21)", "35.00 ± 254.12 (78.74)"]
    results[4] = CellResult(**place, error="Training diverged.", diverged=True)
    assert [cell.partition(" ")[0] for cell in shown()[1:]] == [
        *("diverged", "30.00", "40.00", "50.00", "diverged")
    ]


def test_trials_search_the_methods_options_but_not_the_rates(reproduced, study):
    report = reproduced("protoreg-table-4", only="ce + aggr", trials=2)
    (figure,) = report["figures"]
    identity = json.loads((study / figure["runs"][0] / "run.json").read_text())["identity"]
    assert (identity["lr"], identity["options.sep_weight"]) == (1e-3, 0)
    assert "2 trials" in " ".join(report["departures"])
    assert any((study / "trials").iterdir())
    ((name, chosen),) = figure["chosen"].items()
    weight = identity["options.aggr_weight"]
    assert chosen.get("aggr_weight", 10) == weight
    shown = f"aggr_weight={weight:g}" if chosen else "the defaults"
    assert f"Chosen for {name}: {shown}." in table_of(report).notes


def test_a_search_cannot_switch_off_a_term_of_the_ablation(root, tmp_path):
    def searched(name):
        study = Study([*cells_of(name, root, trials=2).values()], tmp_path)
        spaces = [search.space.choices for search in study.searches.values()]
        return {value for space in spaces for values in space.values() for value in values}

    assert searched("protoreg-4") == searched("protoreg-5") - {0} != searched("protoreg-5")


def test_cars_needs_a_subfolder_beside_other_sets(tmp_path):
    loose = sets.cars(tmp_path)
    sets.cub(loose)
    plan = load_table("protoreg-1").narrowed(["cars"])
    with pytest.raises(FieldmarkError, match=r"Stanford Cars lie directly in .* subfolder"):
        DataRoot(plan, loose, needs_weights=False)


def test_a_users_own_table_is_not_replaced(root, small, tmp_path):
    (tmp_path / "protoreg-table-4.tex").write_text("mine")
    with pytest.raises(FieldmarkError, match=r"could replace its protoreg-table-4\.tex"):
        fieldmark.reproduce("protoreg-4", root, tmp_path, only="ce", **small)
    assert (tmp_path / "protoreg-table-4.tex").read_text() == "mine"


def test_a_test_split_that_had_to_be_made_is_a_departure(small, tmp_path):
    write_close_set(tmp_path / "data" / "aircraft", [("", 10)])
    report = fieldmark.reproduce(
        "protoreg-4", tmp_path / "data", tmp_path / "o", only="ce", **small
    )
    assert sum("aircraft has no test split" in text for text in report["departures"]) == 1


def test_what_is_absent_is_named_at_once_with_its_source(tmp_path):
    sets.cub(tmp_path / "data" / "birds")
    with pytest.raises(FieldmarkError) as refusal:
        fieldmark.reproduce("concept-tuning-4", tmp_path / "data", tmp_path / "out")
    message = str(refusal.value)
    assert all(part in message for part in ("Stanford Cars", "robots.ox.ac.uk", "weights/vit-b"))
    assert "CUB" not in message
    assert not (tmp_path / "out").exists()


def test_waterbirds_must_test_species_that_were_trained_on(tmp_path):
    shutil.rmtree(sets.cub(tmp_path) / "images" / "003.Owl")
    sets.waterbirds(tmp_path)
    with pytest.raises(FieldmarkError, match=r"tests species that .* lacks: 003\.Owl"):
        fieldmark.reproduce("protoreg-2", tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("protoreg-tabel-4", {}, "Did you mean 'protoreg-table-4'"),
        ("protoreg-1", {"only": "cubs"}, "Did you mean 'cub'"),
        ("concept-tuning-5", {"only": "co-tuning"}, "leaves nothing"),
        ("protoreg-4", {"scale": 10}, "at most 1"),
        ("protoreg-4", {"seeds": 0}, "--seeds"),
        ("protoreg-4", {"seed": 3}, "Give --seeds"),
        ("protoreg-4", {"agr_weight": 3}, "Did you mean 'aggr_weight'"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, message, root, tmp_path):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.reproduce(name, root, tmp_path, **arguments)


def test_the_command_lists_estimates_and_runs(command, photos, small, tmp_path):
    listed = {plan["name"]: plan for plan in json.loads(command("--list", "--json").out)}
    assert (len(listed), listed["protoreg-table-1"]["trainings"]) == (23, 160)
    assert "concept-tuning-table-5" in command("--list").out
    assert command("protoreg-4").status == 2

    shutil.copytree(photos, tmp_path / "data" / "aircraft")
    out = tmp_path / "out"
    arguments = ("protoreg-4", "--data-root", tmp_path / "data", "--out", out, "--only", "ce")
    assert "1 cell, 0 finished" in command(*arguments, "--scale=0.01", "--dry-run", **small).out
    assert not out.exists()
    done = command(*arguments, "--scale=0.01", **small)
    assert done.status == 0
    assert "(66.01)" in done.out
    assert "aircraft is not FGVC-Aircraft in its official layout" in done.out
    assert "(66.01)" in (out / "protoreg-table-4.tex").read_text()


def test_a_failed_training_leaves_the_rest_of_the_table(command, root, small, tiny, tmp_path):
    arguments = ("protoreg-1", "--data-root", root, "--out", tmp_path, "--scale=0.01", "--json")
    only = ("--only=cars", "--only=15%", "--only=stochnorm,bss")
    done = command(*arguments, *only, **small | tiny["vit"])
    plain, normed = json.loads(done.out)["figures"]
    assert (done.status, plain["state"], normed["state"]) == (2, "done", "failed")
    assert "batch norm" in normed["problem"]
