import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fieldmark
from fieldmark.engine.loop import Loop
from fieldmark.heads.logistic import fit_logistic
from fieldmark.parts.balance import class_weights
from tests.photo_sets import write_set


def history_of(run):
    return json.loads((run.folder / "history.json").read_text())["epochs"]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("uneven"), train=(20, 5, 3))


def test_class_weights_give_each_class_an_equal_share():
    assert class_weights(torch.tensor([0, 0, 0, 2])).tolist() == [1 / 6, 1 / 6, 1 / 6, 1 / 2]


def test_a_shifted_fit_does_not_learn_how_common_a_class_is():
    labels, blank = torch.tensor([0] * 9 + [1]), torch.ones(10, 2)
    plain = fit_logistic(blank, labels, 2, 0.1)[1]
    shifted = fit_logistic(blank, labels, 2, 0.1, shift=torch.tensor([0.9, 0.1]).log())[1]
    assert -plain.diff().item() == pytest.approx(math.log(9), abs=1e-3)
    assert shifted.diff().item() == pytest.approx(0, abs=1e-3)


def test_uneven_classes_count_alike_unless_turned_off(uneven, tiny, tmp_path, trainers, capsys):
    settings = tiny["cnn"] | {"method": "ce", "epochs": 1}
    fieldmark.train(uneven, tmp_path / "a", **settings)
    assert "--set balance=off" in capsys.readouterr().err
    fieldmark.train(uneven, tmp_path / "b", balance="off", **settings)
    on, off = (each.method.ce(torch.zeros(1, 3), torch.tensor([2])).item() for each in trainers)
    assert (on, off) == pytest.approx((math.log(22 / 2), math.log(3)))


@pytest.mark.parametrize(("balance", "epoch"), [("auto", 2), ("off", 1)])
def test_uneven_classes_choose_the_epoch_by_balanced_accuracy(
    balance, epoch, uneven, tiny, tmp_path, monkeypatch
):
    guesses = iter([[0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 2]])  # of 0, 0, 0, 0, 1, 2
    validate = Loop._validate

    def scripted(self, method):
        logits = torch.eye(3)[next(guesses)]
        with monkeypatch.context() as patch:
            patch.setattr(method, "validation_logits", lambda _: {"net": logits})
            return validate(self, method)

    monkeypatch.setattr(Loop, "_validate", scripted)
    run = fieldmark.train(uneven, tmp_path, method="ce", balance=balance, **tiny["cnn"])
    assert run.metrics["kept_epoch"] == epoch


@pytest.mark.parametrize("method", [{"method": "probe"}, {"steps": ["probe"]}])
def test_a_photo_that_could_be_of_any_class_goes_less_to_the_commonest(method, tiny, tmp_path):
    data = write_set(tmp_path / "data", train=(30, 6, 6), strays=30)  # all grey
    shares = []
    for balance in ("off", "on"):
        run = fieldmark.train(data, tmp_path / balance, balance=balance, **method, **tiny["cnn"])
        logits = load_file(run.folder / "outputs.safetensors")["val.logits"]
        shares.append(logits.softmax(1)[:, 0].mean())
    assert shares[0] > shares[1]


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({}, "crops of 50% or more (off: --set crop_area=1) and mirror flips (off:"),
        ({"flip": False}, "crops of 50% or more (off: --set crop_area=1). Colours"),
        ({"flip": False, "crop_area": 1}, "none."),
    ],
)
def test_the_augmentation_in_force_is_printed(settings, line, photos, tiny, tmp_path, capsys):
    fieldmark.train(photos, tmp_path, method="ce", **settings, **tiny["cnn"] | {"epochs": 1})
    assert f"Augmentation: {line}" in capsys.readouterr().err


def test_each_epoch_reaches_tensorboard_and_the_callback(photos, tiny, tmp_path):
    rows = []
    records = {"tensorboard": True, "geometry": True, "on_epoch": rows.append}
    run = fieldmark.train(photos, tmp_path, method="ce", **records, **tiny["cnn"])
    assert rows == history_of(run)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for group, name in (("loss", "ce"), ("geometry", "spread_ratio")):
        logged = [event.value for event in events.Scalars(f"tuning/{group}/{name}")]
        assert logged == pytest.approx([row[group][name] for row in rows])


def test_without_score_test_the_test_photos_are_never_opened(tiny, tmp_path):
    data = write_set(tmp_path / "data")
    (data / "test/red/0.png").write_text("not a photo")
    run = fieldmark.train(data, tmp_path / "run", method="probe", score_test=False, **tiny["cnn"])
    assert (run.metrics["test"], run.metrics["counts"]["test"]) == (None, 0)


def test_copies_of_a_photo_stay_on_one_side_of_the_split(tiny, tmp_path):
    data = write_set(tmp_path / "data")
    for path in list(data.glob("train/*/*.png")):
        shutil.copy(path, path.with_name(f"copy-{path.name}"))
    fieldmark.train(data, tmp_path / "run", method="probe", **tiny["cnn"])
    split = json.loads((tmp_path / "run/split.json").read_text())
    train, val = ({p["path"].replace("copy-", "") for p in split[s]} for s in ("train", "val"))
    assert val
    assert train.isdisjoint(val)


def test_a_missing_report_is_written_when_the_command_is_run_again(photos, tiny, tmp_path):
    settings = tiny["cnn"] | {"method": "probe"}
    fieldmark.train(photos, tmp_path, **settings)
    assert not (tmp_path / "report.html").exists()
    fieldmark.train(photos, tmp_path, **settings | {"report": True})
    assert "green" in (tmp_path / "report.html").read_text()
