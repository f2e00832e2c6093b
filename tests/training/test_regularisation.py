"""Label smoothing, Mixup, RandAugment and a transform of the user's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode, v2

import fieldmark
from fieldmark import Batch, FieldmarkError
from fieldmark.algorithms.ce import CE
from fieldmark.config.run_config import resolve
from fieldmark.data.threads import prefetch
from fieldmark.data.transforms import SeededTransforms, rand_augment
from fieldmark.engine.mixup import Mixup
from tests.photo_sets import weights_of
from tests.support import seeded, tiny_net, tiny_task

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 24, 3), dtype=np.uint8)
SHRINK = v2.Resize(8)
JITTER = "from torchvision.transforms import v2\njitter = v2.ColorJitter({})\n"


def invert(image):
    return ImageOps.invert(image)


def config_of(**settings):
    return resolve({"data": ".", "method": "ce", **settings})


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_loss_of_a_mixed_and_smoothed_batch_is_the_papers(smoothing):
    task = replace(tiny_task(), label_smoothing=smoothing)
    method, batch = CE(tiny_net("vit"), None, task), next(task.train.batches(4))
    shares = torch.tensor([0.9, 0.3, 1.0, 0.6])
    expected = 0
    for own, share in enumerate(shares):
        image = share * batch.images[own] + (1 - share) * batch.images[own - 1]
        losses = -method.net(image[None])[0].log_softmax(0)
        for photo, weight in ((own, share), (own - 1, 1 - share)):
            smoothed = (1 - smoothing) * losses[batch.labels[photo]] + smoothing * losses.mean()
            expected += weight * smoothed / 4
    mixed = Mixup(alpha=1, classes=3, seed=0)(batch, shares)
    torch.testing.assert_close(method(mixed)["ce"], expected)


def test_labels_of_a_methods_own_making_are_not_mixed():
    class Shifted(fieldmark.Method):
        def forward(self, batch):
            return {"ce": self.ce(torch.eye(3), (batch.labels + 1) % 3)}

    method, batch = Shifted(tiny_net(), None, tiny_task()), Batch((torch.eye(3),), torch.arange(3))
    mixed = Mixup(alpha=1, classes=3, seed=0)(batch, torch.full((3,), 0.5))
    assert method(mixed) == method(batch)


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_a_term_that_reads_one_label_has_the_papers_mean(alpha):
    def loss(share):  # of the label whose photo has this share
        return np.cos(3 * share)

    papers = np.random.default_rng(1).beta(alpha, alpha, 200_000)
    expected = (papers * loss(papers) + (1 - papers) * loss(1 - papers)).mean()
    ours = Mixup(alpha=alpha, classes=2, seed=0).shares(200_000, [0, 0]).numpy()
    assert loss(ours).mean() == pytest.approx(expected, abs=0.01)


def test_randaugment_is_torchvisions():
    ours = SeededTransforms([rand_augment(3, 15, config_of().preprocessing)])
    fill, bilinear = (124, 116, 104), InterpolationMode.BILINEAR
    for seed in range(20):
        with seeded(int(np.random.SeedSequence([seed]).generate_state(1)[0])):
            theirs = v2.RandAugment(3, 15, 31, bilinear, fill)(Image.fromarray(PIXELS))
        np.testing.assert_array_equal(ours(PIXELS, [seed]), theirs)


def test_transforms_depend_on_their_seed_alone_and_leave_the_global_generator():
    on_tensors = [v2.ToImage(), v2.RandomErasing(1, value="random"), v2.ToDtype(torch.float, True)]
    on_tensors += [v2.GaussianNoise(), v2.ToPILImage()]
    choice = v2.RandomChoice([v2.RandomRotation(20), v2.RandomPerspective(), v2.GaussianBlur(3)])
    transforms = SeededTransforms([v2.ColorJitter(0.4, 0.4), choice, v2.Compose(on_tensors)])
    state = torch.get_rng_state()
    threaded = list(prefetch(lambda seed: transforms(PIXELS, [seed]), range(12)))
    np.testing.assert_array_equal(threaded, [transforms(PIXELS, [seed]) for seed in range(12)])
    assert len({view.tobytes() for view in threaded}) == 12
    assert torch.equal(torch.get_rng_state(), state)


def test_each_setting_changes_the_run_and_all_resume_together(photos, tiny, tmp_path, interrupt):
    (tmp_path / "augment.py").write_text(JITTER.format(0.4))
    extras = {"label_smoothing": 0.1, "mixup": 0.4, "randaugment": True}
    extras["transform"] = f"{tmp_path}/augment.py:jitter"
    shared = tiny["vit"] | {"method": "protoreg", "blocks": 1, "cached_views": 2, "select": "last"}

    def weights(name, **more):
        return weights_of(fieldmark.train(photos, tmp_path / name, **shared, **more))

    whole = weights("whole", **extras)
    for left_out in extras:
        without = weights(left_out, **{k: v for k, v in extras.items() if k != left_out})
        assert not torch.equal(without["head.weight"], whole["head.weight"])
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        weights("broken", **extras)
    resumed = fieldmark.train(out=tmp_path / "broken", config=tmp_path / "whole/config.toml")
    torch.testing.assert_close(weights_of(resumed), whole, rtol=0, atol=0)


def test_a_transform_reaches_every_training_view_and_no_other(photos, tiny, tmp_path, capsys):
    checked = []

    class Checking(fieldmark.Method):
        needs_pixels = False

        def forward(self, batch):
            (plain,) = self.task.train.batches(8, batch.indices)
            inputs = self.net.backbone.inputs
            mean, std = torch.tensor([inputs.mean, inputs.std])
            total = (batch.images + plain.images).movedim(1, -1) * std + 2 * mean
            checked.append(torch.allclose(total, torch.tensor(1.0), atol=1e-5))
            return {"ce": self.ce(self.net(batch.images), batch.labels)}

    settings = tiny["vit"] | {"blocks": 1, "cached_views": 1, "epochs": 1, "augment_on": "device"}
    run = fieldmark.train(photos, tmp_path, method=Checking, transform=invert, **settings)
    assert checked == [True] * 3
    assert run.config["transform"] == f"{__name__}:invert"
    assert "Augmentation: your transform." in capsys.readouterr().err


def test_a_transform_counts_by_its_code_and_not_by_its_place(tmp_path):
    prints = []
    for name, strength in (("a", 0.4), ("b", 0.4), ("c", 0.1)):
        (tmp_path / f"{name}.py").write_text(JITTER.format(strength))
        prints.append(config_of(transform=f"{tmp_path}/{name}.py:jitter").fingerprint(""))
    assert prints[0] == prints[1] != prints[2]


def test_only_a_method_that_takes_steps_loses_the_cache():
    assert config_of(label_smoothing=0.1).caches_features
    assert not config_of(mixup=0.2).caches_features
    assert config_of(method="probe", mixup=0.2).caches_features


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"randaugment_ops": 3}, "no effect without randaugment=true"),
        ({"mixup": 0.2, "method": "auto"}, "mixup rules out. Name a --method"),
        ({"label_smoothing": 1}, "below 1"),
        ({"transform": "jitter"}, "FILE.py:NAME"),
        ({"transform": "absent.py:jitter"}, "Cannot load the transform"),
        ({"transform": v2.ColorJitter}, "a function or a callable object"),
        ({"transform": v2.ColorJitter(0.4)}, "needs a name"),
        ({"transform": lambda image: image}, "needs a name"),
        ({"transform": 3}, "transform must be text"),
        ({"transform": "numpy:asarray"}, "must return a PIL image, not a ndarray"),
        ({"transform": f"{__name__}:SHRINK"}, "must keep the view's size"),
    ],
)
def test_bad_settings_are_refused_before_any_work(given, message, photos, tiny, tmp_path):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.train(photos, tmp_path / "run", **tiny["cnn"] | {"method": "ce"} | given)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("solver", ["exact", "epochs"])
def test_a_solved_probe_says_what_it_does_without(solver, photos, tiny, tmp_path, capsys):
    settings = tiny["cnn"] | {"mixup": 0.4, "label_smoothing": 0.1, "probe_solver": solver}
    fieldmark.train(photos, tmp_path, method="probe", **settings)
    is_said = "does without mixup, label_smoothing unless" in capsys.readouterr().err
    assert is_said == (solver == "exact")
