"""A program written against the release's Python API keeps working."""

import dataclasses
import inspect
import os
from functools import reduce

import pytest
import torch
from PIL import Image

import fieldmark
from fieldmark import FieldmarkError, analysis
from tests.release import common
from tests.release.own_method import Everything

pytestmark = pytest.mark.xdist_group("release-api")

SURFACE = common.read_json(common.HERE / "surface.json")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("path", SURFACE["signatures"])
def test_a_public_name_takes_the_calls_that_it_took(path):
    module = analysis if path.startswith("fieldmark.analysis.") else fieldmark
    names = path.removeprefix(f"{module.__name__}.").split(".")
    assert names[0] in module.__all__
    value, released = reduce(getattr, names, module), SURFACE["signatures"][path]
    if released is None:
        return
    present = {name: (kind, default) for name, kind, default in common.parameters(value)}
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            assert kind in [each for each, _ in present.values()]
            continue
        new_kind, new_default = present[name]
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), name
        assert default in (None, new_default), name
        if kind in POSITIONAL:
            assert list(present).index(name) == place, name
    for name in present.keys() - {name for name, _, _ in released}:
        kind, default = present[name]
        assert kind.startswith("VAR_") or default is not None, f"{name} is new and required"


@pytest.mark.parametrize("name", SURFACE["fields"])
def test_a_dataclass_keeps_its_fields(name):
    fields = dataclasses.fields(getattr(fieldmark, name))
    assert {field.name for field in fields} >= set(SURFACE["fields"][name])


def test_classes_keep_their_bases():
    assert issubclass(FieldmarkError, Exception)
    for name in ("Method", "Net", "ClassQueue", "PrototypeBank"):
        assert issubclass(getattr(fieldmark, name), torch.nn.Module)
    assert inspect.isclass(fieldmark.Model)
    assert isinstance(fieldmark.__version__, str)


@pytest.mark.parametrize("method", SURFACE["options"])
def test_a_method_accepts_its_options_by_name(method, inputs, tmp_path):
    options = SURFACE["options"][method]
    (listed,) = fieldmark.methods(method)
    assert listed["name"] == method
    assert listed["options"].keys() >= options.keys()

    # Options are checked before DATA is read, so the error shows whether they all passed.
    settings = common.tiny(inputs) | {k: "none" if v is None else v for k, v in options.items()}
    data, out = tmp_path / "absent-photos", tmp_path / "run"
    with pytest.raises(FieldmarkError, match="absent-photos"):
        fieldmark.train(data, out, method=method, **settings)
    with pytest.raises(FieldmarkError, match="no_such_option"):
        fieldmark.train(data, out, method=method, no_such_option=1, **settings)


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    """A new run, which is given every run setting by name."""
    folder = tmp_path_factory.mktemp("release-run")
    settings = SURFACE["settings"] | common.tiny(inputs) | {"data": inputs / "photos"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIELDMARK_CACHE", str(folder / "cache"))
        return fieldmark.train(out=folder / "run", quiet=True, **settings)


def test_a_run_and_its_model_have_their_members(run, inputs):
    assert isinstance(run, fieldmark.Run)
    assert os.fspath(run) == str(run.folder)
    assert run.model_path == run.folder / "model.safetensors"
    assert run.metrics == common.read_json(run.folder / "metrics.json")
    assert fieldmark.Run(run.folder).metrics == run.metrics

    model, photo = fieldmark.load(run), inputs / "photos/test/a/0.png"
    assert isinstance(model, fieldmark.Model)
    assert model.classes == ["a", "b", "c"]
    assert isinstance(model.notes, list)
    good, bad = model.stream([photo, inputs / "flawed/a/damaged.png"], top=2)
    assert isinstance(good, fieldmark.Prediction)
    assert isinstance(bad, fieldmark.Failure)
    assert (good.path, len(good.top)) == (str(photo), 2)
    assert good.top[0]["label"] == good.label
    assert good.top[0]["confidence"] == good.confidence
    for name in ("path", "label", "confidence", "top", "unknown", "candidates"):
        assert good.to_dict()[name] == getattr(good, name)
    assert (bad.to_dict()["path"], bad.to_dict()["error"]) == (bad.path, bad.error)
    with Image.open(photo) as image:
        assert fieldmark.predict(run, image)[0].path is None
    assert model.embed(photo).shape == (1, 64)
    scores = fieldmark.evaluate(model, inputs / "photos")
    assert (scores["count"], scores["top1"]) == (18, run.metrics["test"]["top1"])


def test_explanations_and_evidence_have_their_members(run, inputs):
    photo = inputs / "photos/test/a/0.png"
    (found,) = fieldmark.explain(run, photo, quiet=True)
    assert found.nearest.keys() == {found.prediction.label, found.runner_up}
    neighbour = found.nearest[found.runner_up][0]
    assert neighbour.path.parent.name == found.runner_up
    assert abs(neighbour.cosine) < 1.001
    assert found.to_dict()["runner_up"] == found.runner_up
    asked = analysis.evidence(fieldmark.load(run), photo, "b", against="c", method="grad-cam")
    assert asked.label == "b"
    for evidence in (found.evidence, found.for_first, found.for_runner_up, asked):
        assert evidence.map.shape == (2, 2)
        assert evidence.picture().size == evidence.photo.size


def test_analyses_of_runs_have_their_members(run, inputs):
    outputs = analysis.read_outputs(run)
    assert (outputs.logits.shape, outputs.classes) == ((18, 3), ["a", "b", "c"])
    assert outputs.names == [outputs.classes[label] for label in outputs.labels]
    assert outputs.photo(1).samefile(inputs / "photos" / outputs.paths[1])
    assert outputs.take([3, 1]).paths == [outputs.paths[3], outputs.paths[1]]
    assert outputs.take(outputs.labels == 2).names == ["c"] * 6
    first, second = analysis.paired_outputs(run, run, "val")
    assert first.paths == second.paths == analysis.read_outputs(run, "val").paths
    assert analysis.run_features(outputs).shape == (18, 64)
    assert analysis.pretrained_features(outputs).shape == (18, 64)
    assert analysis.layer_cka(run).shape == (6, 6)
    measures = {"train_val_distance", "prototype_norm", "principal_alignment", "spread_ratio"}
    assert analysis.run_geometry(run).keys() >= measures


def test_analyses_of_arrays_have_their_members():
    labels = torch.arange(12) % 3
    logits = torch.eye(3)[labels] + torch.linspace(0, 0.1, 36).view(12, 3)
    right = analysis.hits(logits, labels)
    assert right.tolist() == [True] * 12
    assert analysis.per_class_accuracy(logits, labels).tolist() == [1, 1, 1]
    shares = {"only_a": 1, "only_b": 0, "both": 0, "neither": 0}
    assert analysis.win_ratio(right, ~right).items() >= shares.items()
    shares = {"a": 1, "b": 0, "tie": 0}
    assert analysis.per_class_win_ratio(right, ~right, labels).items() >= shares.items()
    assert analysis.negative_transfer(right, ~right) == 1
    bins = analysis.reliability(logits.softmax(1), labels, bins=4)
    lengths = [len(each) for each in (bins.edges, bins.count, bins.confidence, bins.accuracy)]
    assert lengths == [5, 4, 4, 4]
    assert 0 < bins.ece < 1
    scores = analysis.retrieval(logits, labels)
    assert [scores[f"{name}@3"] for name in ("map", "precision", "hit_rate")] == [1, 1, 1]
    cosines, rows = analysis.neighbours(logits, [0], 2)
    assert (cosines.shape, rows.tolist()) == ((1, 2), [[3, 6]])
    assert analysis.cka(logits, logits) == pytest.approx(1)
    layout = analysis.tsne(logits, labels)
    assert (len(layout.rows), len(layout.labels), len(layout.classes)) == (12, 12, 3)
    assert (layout.points.shape, layout.prototypes.shape) == ((12, 2), (3, 2))


def test_a_method_of_ones_own_gets_every_hook(inputs, tmp_path):
    rows, settings = [], common.tiny(inputs) | {"blocks": 1, "epochs": 2, "weight": 2}
    Everything.calls.clear()
    run = fieldmark.train(
        inputs / "photos", tmp_path / "run", method=Everything, on_epoch=rows.append, **settings
    )
    calls = Everything.calls
    epoch = [*["forward", "after_step"] * 3, "after_epoch"]
    assert calls[calls.index("before_epoch 0") :] == [
        *("before_epoch 0", *epoch),
        *("before_epoch 1", *epoch),
    ]
    assert calls.count("setup") == 1
    assert calls.index("prelude") < calls.index("setup") < calls.index("before_epoch 0")
    assert "head_rate_parameters" in calls
    assert rows == common.read_json(run.folder / "history.json")["epochs"]
    stages = [(row["stage"], row["epoch"]) for row in rows]
    assert stages == [("pre-tuning", 1), ("tuning", 1), ("tuning", 2)]
    assert rows[-1]["loss"].keys() == {"ce", "second", "pull", "drift"}
    assert rows[-1].keys() >= {"train_top1", "val_top1", "val_top1_second"}


class Inspector(fieldmark.Method):
    """Freeze the backbone itself, and fail on purpose once it has looked round."""

    def __init__(self, net, options, task):
        super().__init__(net, options, task)
        net.backbone.freeze(2)
        blocks = [block for stage in net.backbone.stages() for block in stage]
        trained = [next(block.parameters()).requires_grad for block in blocks]
        raise FieldmarkError(f"trained blocks: {trained}")


def test_a_method_can_freeze_its_backbone(inputs, tmp_path):
    with pytest.raises(FieldmarkError) as raised:
        fieldmark.train(inputs / "photos", tmp_path, method=Inspector, **common.tiny(inputs))
    assert str([False] * 4 + [True] * 2) in str(raised.value)


class NeedsBatchNorm(fieldmark.Method):
    """Ask for what a ViT lacks."""

    needs = ("batch-norm",)


@pytest.mark.parametrize(
    "settings", [{"method": NeedsBatchNorm}, {"method": Everything, "weight": -1}]
)
def test_a_methods_needs_and_ranges_are_checked(settings, inputs, tmp_path):
    with pytest.raises(FieldmarkError):
        fieldmark.train(inputs / "photos", tmp_path, **settings, **common.tiny(inputs))


def test_a_method_can_be_named_by_its_module():
    (listed,) = fieldmark.methods("tests.release.own_method:Everything")
    assert listed["options"]["decay"]["default"] == 0.9
    assert list(listed["needs"]) == ["feature-map", "source-head"]
