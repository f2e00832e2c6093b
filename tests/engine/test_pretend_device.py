"""Every method, `auto` and the commands on a pretend accelerator, and on a GPU if there is one."""

from contextlib import nullcontext

import pytest
import torch

import fieldmark
from tests.algorithms.test_contract import CASES, settings_for
from tests.photo_sets import write_set
from tests.pretend_device import DeviceError, pretend_device

SHORT = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 4, "augment_on": "device"}


@pytest.fixture(params=["mps", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with pretend_device() if request.param == "mps" else nullcontext():
        yield request.param


@pytest.mark.parametrize(("method", "kind"), CASES)
def test_a_method_keeps_to_the_device(method, kind, photos, tiny, tmp_path):
    settings = settings_for(tiny, method, kind, device="mps", score_test=False, **SHORT)
    with pretend_device() as pretended:
        fieldmark.train(photos, tmp_path, **settings)
    assert {"backward", "_fused_adamw_"} <= pretended.calls


def test_auto_runs_every_stage(device, tiny, tmp_path):
    data = write_set(tmp_path / "data", train=10, strays=3)
    settings = tiny["vit"] | {"device": device, "precision": "auto"}
    run = fieldmark.train(data, tmp_path / "run", budget="10m", **settings)
    assert len(run.plan.stages) > 1
    assert [stage.dropped for stage in run.plan.stages if stage.dropped] == []
    assert run.metrics["test"]["top1"] == 1


def test_a_stopped_run_resumes(device, photos, tiny, tmp_path, interrupt, capsys):
    settings = tiny["cnn"] | {"method": "protoreg", "device": device, "geometry": True}
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path, **settings)
    assert fieldmark.train(photos, tmp_path, **settings).metrics["test"]
    assert "Resuming tuning after epoch 1" in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_run_of_the_cpu_resumes_on_it(device, optimizer, photos, tiny, tmp_path, interrupt):
    settings = tiny["cnn"] | {"method": "ce", "optimizer": optimizer}
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path, **settings)
    assert fieldmark.train(photos, tmp_path, **settings | {"device": device}).metrics["test"]


def test_a_saved_model_is_used_as_on_the_cpu(device, trained, photos, tiny, tmp_path):
    there, here = (fieldmark.load(trained, device=each) for each in (device, "cpu"))
    photo = photos / "test/red/0.png"
    torch.testing.assert_close(there.embed(photos), here.embed(photos), rtol=0, atol=1e-4)
    assert fieldmark.evaluate(there, photos)["top1"] == fieldmark.evaluate(here, photos)["top1"]
    assert fieldmark.explain(there, photo)[0].prediction.label == here.predict(photo)[0].label

    (tmp_path / "new/grey").mkdir(parents=True)
    for path in write_set(tmp_path / "grey", strays=3).glob("train/red/[012].png"):
        path.rename(tmp_path / "new/grey" / path.name)
    added = fieldmark.add(trained, tmp_path / "new", tmp_path / "added", device=device)
    assert fieldmark.load(added, device="cpu").classes[-1] == "grey"


def test_check_and_report_run(device, photos, tiny, tmp_path):
    weights = {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size")}
    assert fieldmark.check(photos, device=device, **weights)["classes"] == ["blue", "green", "red"]
    run = fieldmark.train(photos, tmp_path, method="ce", **tiny["cnn"] | SHORT)
    assert fieldmark.report(run, device=device).is_file()


FAULTS = {
    "mixes tensors": lambda logits: logits + torch.ones(3),
    "__getitem__ mixes": lambda logits: torch.eye(3)[logits.argmax(1)],
    "NumPy": lambda logits: logits.detach().numpy(),
    "float64": lambda logits: logits.double(),
    "generator": lambda logits: torch.rand(3, device=logits.device, generator=torch.Generator()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_passes_on_the_cpu_and_is_caught(fault, photos, tiny, tmp_path):
    class Careless(fieldmark.Method):
        def forward(self, batch):
            logits = self.net(batch.images)
            FAULTS[fault](logits)
            return {"ce": self.ce(logits, batch.labels)}

    settings = tiny["cnn"] | SHORT | {"method": Careless}
    fieldmark.train(photos, tmp_path / "cpu", **settings)
    with pretend_device(), pytest.raises(DeviceError, match=fault):
        fieldmark.train(photos, tmp_path / "device", **settings | {"device": "mps"})


def test_channels_last_batch_norm_is_caught(photos, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fieldmark.models.devices._contiguous_input", lambda *_: None)
    settings = tiny["cnn"] | {"method": "ce", "device": "mps", "augment_on": "host"}
    with pretend_device(), pytest.raises(DeviceError, match="channels-last"):
        fieldmark.train(photos, tmp_path, **settings)
