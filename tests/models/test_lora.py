"""LoRA's layers, and whole runs with it. The contract test covers it with each method."""

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d
from torch.nn.utils import parametrize

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.config.overrides import merge_overrides
from fieldmark.config.run_config import resolve
from fieldmark.models.adapters import LoRA, LowRankUpdate
from tests.support import seeded, tiny_net


def adapted(layer):
    update = LowRankUpdate(layer.weight, rank=2, alpha=3)
    nn.init.normal_(update.b)
    parametrize.register_parametrization(layer, "weight", update)
    return update


@seeded(0)
def test_a_linear_layer_adds_the_papers_side_branch():
    layer, inputs = nn.Linear(5, 4), torch.randn(3, 5)
    before, update = layer(inputs), adapted(layer)
    torch.testing.assert_close(layer(inputs), before + 3 / 2 * inputs @ update.a.T @ update.b.T)


@seeded(0)
def test_a_convolution_adds_a_narrow_convolution_and_a_pointwise_one():
    layer, inputs = nn.Conv2d(3, 4, 3, stride=2), torch.randn(2, 3, 7, 7)
    before, update = layer(inputs), adapted(layer)
    narrow = conv2d(inputs, update.a.view(2, 3, 3, 3), stride=2)
    branch = conv2d(narrow, update.b[..., None, None])
    torch.testing.assert_close(layer(inputs), before + 3 / 2 * branch)


@pytest.mark.parametrize("blocks", [1, "all"])
@pytest.mark.parametrize("kind", ["cnn", "vit"])
@seeded(0)
def test_it_starts_as_the_backbone_and_merging_changes_no_output(kind, blocks):
    backbone, images = tiny_net(kind).backbone.eval(), torch.randn(2, 3, 32, 32)
    keys, before, lora = backbone.state_dict().keys(), backbone(images), LoRA(blocks, rank=2)
    lora.apply(backbone)
    torch.testing.assert_close(backbone(images), before)

    trained = {name: each for name, each in backbone.named_parameters() if each.requires_grad}
    assert {name.rpartition(".")[2] for name in trained} == {"a", "b"}
    names = backbone.structure.blocks
    touched = [block for block in names if any(f"model.{block}." in name for name in trained)]
    assert touched == list(names if blocks == "all" else names[-1:])

    for factor in trained.values():
        nn.init.normal_(factor, std=0.1)
    tuned = backbone(images)
    assert not torch.allclose(tuned, before, atol=1e-3)
    lora.merge(backbone)
    torch.testing.assert_close(backbone(images), tuned)
    assert backbone.state_dict().keys() == keys


def test_it_learns_in_bf16_and_its_file_exports(photos, tiny, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = {"adapter": "lora", "steps_per_epoch": 8, "head_lr": 1e-2, "precision": "bf16"}
    run = fieldmark.train(photos, tmp_path / "run", method="ce", **tiny["cnn"] | settings)
    assert run.metrics["test"]["top1"] == 1
    fieldmark.export(run, onnx=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_outputs()[0].shape[1] == 3


def test_auto_adapts_its_fine_tuning_and_leaves_its_probe(photos, tiny, tmp_path, capsys):
    steps = ["probe", "protoreg-lp blocks=1 cached_views=2"]
    run = fieldmark.train(photos, tmp_path, steps=steps, adapter="lora", lora_rank=3, **tiny["vit"])
    assert [stage.dropped for stage in run.plan.stages] == [None, None]
    assert "the top 1 of 6 blocks with LoRA of rank 3" in capsys.readouterr().err


def test_its_rate_replaces_the_recipes_but_not_the_users():
    given = {"data": ".", "method": "ce", "adapter": "lora"}
    assert (resolve(given).optim.lr, resolve(given).model.blocks) == (1e-3, 2)
    assert resolve(given | {"lr": 0.5}).optim.lr == 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lora_rank": 4}, "lora_rank has no effect without adapter=lora"),
        ({"adapter": "lora", "blocks": 0}, "needs blocks to adapt"),
        ({"adapter": "lora", "lora_rank": 0}, "lora_rank must be at least 1"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(given, message):
    with pytest.raises(FieldmarkError, match=message):
        resolve({"data": ".", "method": "ce", **given})


@pytest.mark.parametrize("adapter", ["all", "lora"])
def test_a_probe_step_does_without_the_adapter(adapter):
    config = resolve({"data": "photos", "backbone": "resnet18", "adapter": adapter})
    assert config.for_stage("probe", {}).model.adapter is None


def test_another_adapter_outdates_a_configs_lora_settings(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("data = 'photos'\nmethod = 'ce'\nadapter = 'lora'\nlora_rank = 3")
    assert resolve(merge_overrides(path, {"adapter": "all"})).model.adapter == "all"
