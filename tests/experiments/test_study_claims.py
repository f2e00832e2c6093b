from argparse import Namespace
from collections import Counter
from itertools import chain, product
from pathlib import Path

import pytest

from benchmarks import study
from fieldmark.experiments.results import CellResult


def test_the_ablation_compares_arms_with_the_same_rates():
    chosen = {method: {} for method in study.METHODS} | {"protoreg": {"lr": 0.123}}
    arms = {
        cell.variant: cell.config.explicit for cell in study.cells_of(Path("d"), chosen, {}, 1, 1)
    }
    claims = [claim for claim in study.CLAIMS["ProtoReg"] if claim.sets == ["aircraft"]]
    compared = {arm for claim in claims for arm, _ in (*claim.higher, *claim.lower)}
    assert {arms[arm].get("lr") for arm in compared} == {0.123}
    assert "neither" in compared
    assert arms["neither"]["aggr_weight"] == arms["neither"]["sep_weight"] == 0


def test_verdicts_that_leave_out_the_photos_noise_say_so():
    results = [
        CellResult(
            arm=arm,
            method=arm,
            dataset=name,
            amount="15%",
            seed=seed,
            test={"top1": 0.5, "ece_uncalibrated": 0.1 + gap * seed},
            extra={"waterbirds": {"top1": 0.3 + gap * seed}},
            hits="0110" if gap * seed else "1100",
        )
        for arm, gap in (("ce", 0), ("protoreg", 0.01))
        for name in study.SETS
        for seed in range(3)
    ]
    assert {row["claim"]: row["verdict"] for row in study.verdicts(results) if "p" in row} == {
        "protoreg beats ce at 15%": "within noise",
        "protoreg loses less than ce on Waterbirds": "within noise (seeds only)",
        "protoreg has a lower raw calibration error than ce": "within noise (seeds only)",
    }


def test_the_long_parts_train_every_arm_that_their_claims_name():
    arguments = Namespace(data=Path("d"), seeds=3)
    long_arms = {"probe": study.STRONG_PROBE} | {m: {"method": m} for m in study.LONG_METHODS}
    for arms, settings, by_paper, steps in (
        (long_arms, study.LONG, study.LONG_CLAIMS, 2000),
        (study.DINOV2_ARMS, study.DINOV2, study.DINOV2_CLAIMS, 200),
    ):
        cells = study.cells_on_two_sets(arguments, arms, settings)
        assert {c.config.optim.epochs * c.config.optim.steps_per_epoch for c in cells} == {steps}
        rows = Counter(cell.row for cell in cells)
        for claim in chain(*by_paper.values()):
            for (arm, amount), name in product([*claim.higher, *claim.lower], claim.sets):
                assert rows[arm, name, amount] == 3


def test_the_defaults_are_judged_by_paired_validation_scores():
    assert study.DEFAULTS["score_test"] is False
    new, old = {"a": [0.5, 0.7, 0.9], "b": [0.4, 0.6]}, {"a": [0.4, 0.6], "b": [0.1, 0.3]}
    assert study.validation_gain(new, old) == pytest.approx({"difference": 0.2, "margin": 0})
    assert study.validation_gain({"a": []}, {"a": []}) == {"difference": None, "margin": None}
