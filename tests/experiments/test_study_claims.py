from argparse import Namespace
from collections import Counter
from itertools import chain, product
from pathlib import Path

import pytest

from benchmarks.study import claims, parts
from fieldmark.experiments.results import CellResult


def test_the_ablation_compares_arms_with_the_same_rates():
    chosen = {method: {} for method in parts.METHODS} | {"protoreg": {"lr": 0.123}}
    arms = {
        cell.variant: cell.config.explicit for cell in parts.cells_of(Path("d"), chosen, {}, 1, 1)
    }
    ablated = [claim for claim in claims.CLAIMS["ProtoReg"] if claim.sets == ["aircraft"]]
    compared = {arm for claim in ablated for arm, _ in (*claim.higher, *claim.lower)}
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
        for name in claims.SETS
        for seed in range(3)
    ]
    assert {row["claim"]: row["verdict"] for row in claims.verdicts(results) if "p" in row} == {
        "protoreg beats ce at 15%": "within noise",
        "protoreg loses less than ce on Waterbirds": "within noise (seeds only)",
        "protoreg has a lower raw calibration error than ce": "within noise (seeds only)",
    }


def test_the_long_parts_train_every_arm_that_their_claims_name():
    arguments = Namespace(data=Path("d"), seeds=3)
    long_arms = {"probe": parts.STRONG_PROBE} | {m: {"method": m} for m in parts.LONG_METHODS}
    for arms, settings, by_paper, steps in (
        (long_arms, parts.LONG, claims.LONG_CLAIMS, 2000),
        (parts.DINOV2_ARMS, parts.DINOV2, claims.DINOV2_CLAIMS, 200),
    ):
        cells = parts.cells_on_two_sets(arguments, arms, settings)
        assert {c.config.optim.epochs * c.config.optim.steps_per_epoch for c in cells} == {steps}
        rows = Counter(cell.row for cell in cells)
        for claim in chain(*by_paper.values()):
            for (arm, amount), name in product([*claim.higher, *claim.lower], claim.sets):
                assert rows[arm, name, amount] == 3


def test_the_defaults_are_judged_by_paired_validation_scores():
    assert parts.DEFAULTS["score_test"] is False
    new = {"birds": {"0": "1111", "1": "1111", "2": "0000"}, "aircraft": {"0": "10", "1": "01"}}
    old = {"birds": {"1": "0000", "0": "0000"}, "aircraft": {"1": "01", "0": "10"}}
    assert claims.validation_gain(new, old) == pytest.approx({"difference": 0.5, "margin": 0})
    assert claims.validation_gain(new, old | {"aircraft": {"0": "10"}}) is None
