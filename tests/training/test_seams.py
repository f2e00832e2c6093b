"""Adapters, what a method is told, the hook before saving, callbacks and logging."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.errors import DivergenceError
from fieldmark.models.adapters import ADAPTERS, Adapter
from tests.photo_sets import weights_of


class Scale(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(rows, 1))

    def forward(self, weight):
        return self.factor * weight


class ScaleRows(Adapter):
    """Learns a factor for each row of one matrix."""

    def apply(self, backbone):
        backbone.freeze(self.blocks)
        backbone.requires_grad_(False)
        layer = backbone.model.blocks[-1].mlp.fc1
        parametrize.register_parametrization(layer, "weight", Scale(layer.out_features))

    def merge(self, backbone):
        parametrize.remove_parametrizations(backbone.model.blocks[-1].mlp.fc1, "weight")


@pytest.mark.parametrize("cached_views", [0, 2])
@pytest.mark.parametrize("method", ["ce", "protoreg-lp"])
def test_an_adapter_combines_with_a_loss_resumes_and_leaves_a_plain_file(
    method, cached_views, photos, tiny, tmp_path, monkeypatch, interrupt
):
    monkeypatch.setitem(ADAPTERS, "scale-rows", ScaleRows)
    settings = tiny["vit"] | {"method": method, "adapter": "scale-rows", "blocks": 1, "lr": 0.01}
    settings |= {"cached_views": cached_views, "select": "last"}
    whole = weights_of(fieldmark.train(photos, tmp_path / "whole", **settings))
    start = {f"backbone.model.{k}": v for k, v in load_file(settings["backbone"]).items()}
    moved = [key for key in whole.keys() & start if not torch.equal(whole[key], start[key])]
    assert moved == ["backbone.model.blocks.5.mlp.fc1.weight"]
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path / "broken", **settings)
    resumed = fieldmark.train(photos, tmp_path / "broken", **settings)
    torch.testing.assert_close(weights_of(resumed), whole, rtol=0, atol=0)


@pytest.mark.parametrize("given", [{"adapter": "top-blocks"}, {"adapter": "all", "blocks": 2}])
def test_an_adapter_that_contradicts_blocks_is_refused(given, photos, tiny, tmp_path):
    with pytest.raises(FieldmarkError, match=f"adapter={given['adapter']}"):
        fieldmark.train(photos, tmp_path / "run", method="ce", **given, **tiny["cnn"])
    assert not (tmp_path / "run").exists()


def test_a_method_knows_the_class_names_and_each_photos_row(photos, tiny, tmp_path):
    rows = []

    class Checking(fieldmark.Method):
        def setup(self):
            assert self.task.class_names == ("blue", "green", "red")
            self.means = self.task.train.encode(lambda images: images.mean((2, 3)))
            (batch,) = self.task.train.batches(8, [5, 2])
            assert batch.indices.tolist() == [5, 2]

        def forward(self, batch):
            torch.testing.assert_close(batch.images.mean((2, 3)), self.means[batch.indices])
            rows.extend(batch.indices.tolist())
            return {"ce": self.ce(self.net(batch.images), batch.labels)}

    fieldmark.train(photos, tmp_path, method=Checking, crop_area=1, **tiny["cnn"] | {"epochs": 1})
    assert sorted(rows) == list(range(18)) != rows


class Wrapping(fieldmark.Method):
    def __init__(self, net, options, task):
        super().__init__(net, options, task)
        ScaleRows(1).apply(net.backbone)

    def forward(self, batch):
        return {"ce": self.ce(self.net(batch.images), batch.labels)}


def test_changed_layers_are_refused_before_training_unless_a_hook_restores_them(
    photos, tiny, tmp_path
):
    class Unwrapping(Wrapping):
        @torch.no_grad()
        def before_save(self):
            ScaleRows(1).merge(self.net.backbone)
            self.net.head.bias[1] = 1000

    with pytest.raises(FieldmarkError, match="before_save"):
        fieldmark.train(photos, tmp_path / "run", method=Wrapping, **tiny["vit"])
    assert not (tmp_path / "run").exists()
    metrics = fieldmark.train(photos, tmp_path / "run", method=Unwrapping, **tiny["vit"]).metrics
    assert (metrics["val"]["top1"], metrics["test"]["top1"]) == pytest.approx((1 / 3, 1 / 3))


def test_a_callback_follows_a_run_and_can_cancel_it(photos, tiny, tmp_path):
    class Cancelled(Exception):
        pass

    class Following(fieldmark.Callback):
        def __init__(self, cancel_at=None):
            self.events, self.cancel_at = [], cancel_at

        def on_stage_start(self, name, method):
            self.events.append((name, method))

        def on_progress(self, description, done, total):
            if description == "Tuning":
                self.events.append(f"{done}/{total}")
                if done == self.cancel_at:
                    raise Cancelled

        def on_epoch_end(self, row):
            self.events.append(row["epoch"])

        def on_model_saved(self, path):
            self.events.append(path.name)

    settings, first, second = (
        tiny["cnn"] | {"method": "ce", "quiet": True},
        Following(4),
        Following(),
    )
    with pytest.raises(Cancelled):
        fieldmark.train(photos, tmp_path, callback=first, **settings)
    fieldmark.train(photos, tmp_path, callback=second, **settings)
    assert first.events == [("tuning", "ce"), "1/6", "2/6", "3/6", 1, "4/6"]
    assert second.events == [("tuning", "ce"), "4/6", "5/6", "6/6", 2, "model.safetensors"]


def test_messages_go_through_the_logger(photos, tiny, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr(logging.getLogger("fieldmark"), "handlers", [caplog.handler])
    fieldmark.train(photos, tmp_path / "a", method="probe", quiet=True, **tiny["cnn"])
    assert not caplog.records
    fieldmark.train(photos, tmp_path / "b", method="probe", **tiny["cnn"])
    levels = {record.getMessage()[:5]: record.levelname for record in caplog.records}
    assert (levels["Data:"], levels["Note:"]) == ("INFO", "WARNING")
    assert tuple(capsys.readouterr()) == ("", "")


def test_an_error_keeps_its_type_across_processes(photos, tiny, tmp_path):
    with pytest.raises(DivergenceError):
        fieldmark.train(photos, tmp_path, method="ce", devices=2, head_lr=1e38, **tiny["cnn"])
