from pathlib import Path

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
