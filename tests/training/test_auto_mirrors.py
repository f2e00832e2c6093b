"""With few photos, the solved head of `auto` learns from their mirror images too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fieldmark
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.lda import LDA
from fieldmark.heads.logistic import WhitenedLogistic
from fieldmark.heads.selection import do_mirrors_harm
from fieldmark.training import stage
from fieldmark.training.auto.budget import BudgetScheduler
from fieldmark.training.auto.planner import Planner
from tests.photo_sets import write_set


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("few"), train=6)


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "tuning", lambda *_: [])
    return lambda data, out="run", **more: fieldmark.train(
        data, tmp_path / out, **tiny["vit"] | more
    )


@pytest.mark.parametrize("solver", [LDA(), WhitenedLogistic()])
@pytest.mark.parametrize("is_joined", [False, True])
def test_mirrors_count_as_training_photos_and_held_out_ones_stay_out(solver, is_joined):
    features, mirrors = torch.randn(2, 12, 6, generator=torch.Generator().manual_seed(0))
    labels, used = torch.arange(12) % 3, 12 if is_joined else 9
    train, val = (LabelledFeatures(features[at], labels[at]) for at in (slice(9), slice(9, 12)))
    fold = FoldFeatures(train=train, val=val, classes=3, mirrors=mirrors).narrowed(4)
    both = torch.cat([features[:used], mirrors[:used]])[:, :4]
    plain = replace(fold, train=LabelledFeatures(both, labels[:used].repeat(2)), mirrors=None)
    found = solver.fit_with_names(fold.joined() if is_joined else fold)
    torch.testing.assert_close(found, solver.fit(plain))


def test_the_features_are_those_of_mirrored_photos(few, train, monkeypatch):
    seen = []
    monkeypatch.setattr(stage, "do_mirrors_harm", lambda folds: seen.append(folds[0]))
    model = fieldmark.load(train(few, precision="fp32", eval_crop=1))
    photos = [Image.open(path) for path in sorted(few.glob("train/*/*"))]
    plain, mirrored = (model.encoder.encode(p) for p in (photos, [*map(ImageOps.mirror, photos)]))
    fold, width = seen[0].joined(), plain.shape[1]
    order = torch.cdist(fold.train.features[:, :width], plain).argmin(1)
    distances = torch.cdist(fold.mirrors[:, :width], torch.cat([mirrored, plain]))
    assert distances.argmin(1).tolist() == order.tolist()


def test_the_config_repeats_the_choice_and_an_older_one_has_none(few, train, monkeypatch, tmp_path):
    monkeypatch.setattr(stage, "do_mirrors_harm", lambda _: False)
    run, without = train(few), train(few, "without", use_mirrors=False)
    assert (run.plan.use_mirrors, without.plan.use_mirrors) == (True, False)
    assert run.model_path.read_bytes() != without.model_path.read_bytes()
    again = fieldmark.train(config=run.folder / "config.toml", out=tmp_path / "again")
    assert again.model_path.read_bytes() == run.model_path.read_bytes()

    text = (run.folder / "config.toml").read_text().replace("use_mirrors = true\n", "")
    (tmp_path / "older.toml").write_text(text)
    older = fieldmark.train(config=tmp_path / "older.toml", out=tmp_path / "older")
    assert older.model_path.read_bytes() == without.model_path.read_bytes()


def test_the_first_model_does_not_wait_for_them(few, train, monkeypatch, tmp_path):
    had_model = []

    def seconds(*_):
        had_model.append((tmp_path / "run/model.safetensors").exists())
        return 0

    monkeypatch.setattr(BudgetScheduler, "mirror_seconds", seconds)
    train(few)
    assert had_model == [True]


@pytest.mark.parametrize(
    ("count", "settings", "seconds"),
    [
        (9, {}, 0),
        (1, {}, 0),
        (6, {"flip": False}, 0),
        (6, {}, 200),
        (9, {"use_mirrors": True}, 200),
    ],
    ids=["many photos", "none held out", "no flips", "no time", "no time though asked for"],
)
def test_when_there_are_none(count, settings, seconds, train, monkeypatch, tmp_path):
    monkeypatch.setattr(BudgetScheduler, "mirror_seconds", lambda *_: seconds)
    data = write_set(tmp_path / "data", train=count)
    run = train(data, **settings)
    assert not run.plan.use_mirrors
    assert "use_mirrors = true" not in (run.folder / "config.toml").read_text()


@pytest.mark.parametrize(("count", "choice"), [(9, True), (6, False)])
def test_the_users_choice_outlasts_a_new_budget(count, choice, train, tmp_path):
    run = train(write_set(tmp_path / "data", train=count), use_mirrors=choice)
    again = fieldmark.train(config=run.folder / "config.toml", out=tmp_path / "again", budget="20m")
    assert run.plan.use_mirrors == again.plan.use_mirrors == choice


def test_stored_ones_cost_no_time(few, train, monkeypatch):
    train(few)
    monkeypatch.setattr(BudgetScheduler, "photo_seconds", lambda _: 1000)
    assert train(few, "again").plan.use_mirrors


@pytest.mark.parametrize("has_pair", [False, True])
def test_one_pair_that_mirrors_each_other_is_found_among_many_classes(has_pair):
    rng, classes = torch.Generator().manual_seed(0), 100
    means, labels = torch.randn(classes, 32, generator=rng), torch.arange(classes).repeat(5)
    means[:2] *= 3
    turned = means[[1, 0, *range(2, classes)]] if has_pair else means
    features, mirrors = (
        each[labels] + 1.3 * torch.randn(len(labels), 32, generator=rng) for each in (means, turned)
    )
    folds = []
    for number in range(5):
        is_val = torch.arange(len(labels)) // classes == number
        train, val = (LabelledFeatures(features[at], labels[at]) for at in (~is_val, is_val))
        ordered = torch.cat([mirrors[~is_val], mirrors[is_val]])
        folds.append(FoldFeatures(train=train, val=val, classes=classes, mirrors=ordered))
    assert do_mirrors_harm(folds) == has_pair


def test_classes_that_mirror_each_other_are_still_told_apart(train, tiny, tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "hands"
    for name, side in {"left": slice(16), "right": slice(16, 32)}.items():
        (data / name).mkdir(parents=True)
        for number in range(8):
            pixels = rng.integers(0, 90, (32, 32, 3), dtype=np.uint8)
            pixels[:, side] += 160
            Image.fromarray(pixels).save(data / name / f"{number}.png")
    run = train(data, **tiny["cnn"])  # a ViT with random weights is nearly blind to position
    without = train(data, "without", use_mirrors=False, **tiny["cnn"])
    assert run.plan.use_mirrors
    assert run.metrics["val"]["top1"] == 1
    assert run.model_path.read_bytes() == without.model_path.read_bytes()
