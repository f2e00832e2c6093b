"""Mean ± SD tables, and the versions and device that a study records."""

import csv
import json
import platform
from dataclasses import asdict
from statistics import stdev

import pytest
import torch

import fieldmark
from fieldmark.experiments.results import CellResult, summarise
from fieldmark.reporting.study import comparison_table, sd_table


def comparison_of(scores):
    results = [
        CellResult(
            arm=arm,
            dataset="moths",
            amount=amount,
            seed=seed,
            method=arm,
            test=top1 and {"top1": top1},
            seconds=1,
            labels=[seed],
        )
        for (arm, amount), by_seed in scores.items()
        for seed, top1 in enumerate(by_seed)
    ]
    rows = [asdict(row) for row in summarise(results)]
    return {"rows": rows, "metric": "top1", "baseline": "ce", "notes": []}


def test_the_sd_table_has_a_papers_shape_and_no_mean_of_some_seeds():
    scores = {("ce", "15%"): [0.2, 0.3, 0.4], ("bss", "15%"): [0.5, None, 0.5]}
    scores |= {("ce", "all"): [0.6, 0.6, 0.6], ("bss", "all"): [0.7, 0.72, 0.8]}
    comparison = comparison_of(scores)
    table = sd_table(comparison)
    assert table.header == ["Method", "15%", "all"]
    assert table.rows == [["ce", "30.0 ± 10.0", "60.0 ± 0.0"], ["bss", "n/a", "74.0 ± 5.3"]]
    assert comparison["rows"][3]["sd"] == pytest.approx(stdev(scores["bss", "all"]))
    assert comparison_table(comparison).rows[0][3:5] == ["30.0 ± 24.8", "10.0"]


def test_one_seed_has_no_sd():
    table = sd_table(comparison_of({("ce", "all"): [0.25]}))
    assert table.rows == [["ce", "25.0"]]
    assert "deviation" not in table.notes[0]


def test_runs_cells_and_searches_say_what_made_them(photos, tiny, tmp_path):
    study, settings = tmp_path / "study", tiny["cnn"] | {"epochs": 1, "trials": 1}
    comparison = fieldmark.compare(photos, study, methods="ce", seeds=2, **settings)
    cell = comparison["cells"][0]
    tuning = fieldmark.tune(photos, study, method="ce", **settings)
    for result in (fieldmark.Run(study / cell["run"]).metrics, cell, comparison, tuning):
        assert result["device"] == "cpu in fp32"
        assert result["versions"]["torch"] == torch.__version__
        assert result["versions"]["python"] == platform.python_version()
    assert "the defaults" in (study / "table.md").read_text()  # what the one trial chose
    assert r"$\pm$" in (study / "table.sd.tex").read_text()
    assert not any("different devices" in note for note in comparison["notes"])

    file = next(study.glob("cells/*seed-1*.json"))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"device": "cuda in bf16"}))
    mixed = fieldmark.compare(photos, study, methods="ce", seeds=2, **settings)
    assert mixed["device"] == "cpu in fp32; cuda in bf16"
    assert any("different devices" in note for note in mixed["notes"])
    with (study / "cells.csv").open(encoding="utf-8-sig", newline="") as lines:
        assert [row["device"] for row in csv.DictReader(lines)] == mixed["device"].split("; ")
