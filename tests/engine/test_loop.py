import json

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import fieldmark
from fieldmark.engine import runtime
from fieldmark.engine.step import TrainStep
from tests.photo_sets import weights_of, write_set


@pytest.mark.parametrize("counts", [(3, 3, 3), (1, 4, 4), (1, 1, 1)])
def test_a_lone_last_photo_and_a_class_of_one_both_train(counts, tiny, tmp_path):
    data = write_set(tmp_path / "data", train=counts, test=0)
    run = fieldmark.train(data, tmp_path / "run", method="protoreg", val_fraction=0, **tiny["cnn"])
    assert run.metrics["counts"] == {"train": sum(counts), "val": 0, "test": 0}
    assert (run.metrics["val"], run.metrics["test"], run.metrics["kept_epoch"]) == (None, None, 2)
    assert fieldmark.load(run).classes == ["blue", "green", "red"]


def test_the_earliest_best_epoch_is_kept(photos, tiny, tmp_path, monkeypatch):
    heads, scores = [], iter([0.2, 0.8, 0.8, 0.5])

    def scripted(self, method):
        heads.append(method.net.head.weight.detach().clone())
        return torch.zeros(len(self.val), 3), {"val_top1": next(scores)}

    monkeypatch.setattr("fieldmark.engine.loop.Loop._validate", scripted)
    run = fieldmark.train(photos, tmp_path, method="ce", **tiny["vit"] | {"epochs": 4})
    assert run.metrics["kept_epoch"] == 2
    assert torch.equal(weights_of(run)["head.weight"], heads[1])
    assert not torch.equal(heads[1], heads[2])


def test_accumulation_gives_the_whole_batchs_step(photos, tiny, tmp_path):
    settings = tiny["vit"] | {"method": "protoreg", "optimizer": "sgd", "lr": 0.01, "batch_size": 6}
    whole, parts = (
        weights_of(fieldmark.train(photos, tmp_path / str(n), accumulate=n, **settings))
        for n in (1, 3)
    )
    torch.testing.assert_close(parts, whole)


def test_two_devices_train_as_one_does_and_count_each_photo_once(photos, tiny, tmp_path):
    settings = tiny["vit"] | {"method": "protoreg", "optimizer": "sgd", "lr": 0.01, "batch_size": 6}
    one, two = (fieldmark.train(photos, tmp_path / str(n), devices=n, **settings) for n in (1, 2))
    torch.testing.assert_close(weights_of(two), weights_of(one))
    outputs = [load_file(run.folder / "outputs.safetensors") for run in (one, two)]
    assert len(outputs[1]["val.logits"]) == 3  # not a multiple of two
    assert outputs[0].keys() == outputs[1].keys()
    for name, value in outputs[0].items():
        step = torch.finfo(torch.half).eps if name.endswith("features") else 1e-4  # as stored
        torch.testing.assert_close(outputs[1][name], value, rtol=step, atol=1e-4)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, (2, 4)),
        ({"SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_NUM_NODES": "3"}, (3, 2)),
        ({"SLURM_NTASKS": "6"}, (1, 1)),  # a batch script without srun
    ],
)
def test_nodes_and_devices_come_from_the_launcher(environment, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert runtime._cluster(1)[1:] == expected


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_the_size_of_the_cache_does_not_change_the_result(cache_mb, photos, tiny, tmp_path):
    settings = tiny["vit"] | {"blocks": 2, "cached_views": 3, "select": "last", "optimizer": "sgd"}
    small, large = (
        weights_of(fieldmark.train(photos, tmp_path / str(mb), cache_mb=mb, **settings))
        for mb in (cache_mb, 100)
    )
    torch.testing.assert_close(small, large, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_cached_blocks_train_as_frozen_blocks_do(kind, photos, tiny, tmp_path):
    plain = {"method": "ce", "blocks": 1, "crop_area": 1, "flip": False, "optimizer": "sgd"}
    cached, direct = (
        weights_of(
            fieldmark.train(photos, tmp_path / str(n), cached_views=n, **plain, **tiny[kind])
        )
        for n in (1, 0)
    )
    torch.testing.assert_close(cached, direct, rtol=1e-3, atol=1e-4)
    start = load_file(tiny[kind]["backbone"])
    moved = {
        k for k in start if not torch.equal(start[k], cached.get(f"backbone.model.{k}", start[k]))
    }
    assert moved
    assert all(key.startswith(("layer4.", "blocks.5.", "norm.")) for key in moved)


@pytest.mark.parametrize("method", ["ce", "protoreg", "protoreg-lp"])
def test_a_step_reads_nothing_back_from_the_device(method, photos, tiny, tmp_path, monkeypatch):
    operations, step = set(), TrainStep.step

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    def recorded(self, *arguments):
        with Recording():
            return step(self, *arguments)

    monkeypatch.setattr(TrainStep, "step", recorded)
    fieldmark.train(photos, tmp_path, method=method, **tiny["cnn"])
    assert "_fused_adamw_" in operations
    assert not operations & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"}


def test_a_nan_loss_stops_with_the_last_good_checkpoint_whole(photos, tiny, tmp_path):
    class Diverging(fieldmark.Method):
        def before_epoch(self, epoch):
            self.scale = torch.nan if epoch else 1.0

        def forward(self, batch):
            return {"wild": self.ce(self.net(batch.images), batch.labels) * self.scale}

    with pytest.raises(fieldmark.FieldmarkError, match=r"epoch 2: the loss term 'wild'.*--set lr="):
        fieldmark.train(photos, tmp_path, method=Diverging, **tiny["cnn"])
    saved = torch.load(tmp_path / "checkpoint-tuning.pt")
    assert saved["outcome"]["epochs"] == 1
    assert all(tensor.isfinite().all() for tensor in saved["method"].values())
    assert not (tmp_path / "model.safetensors").exists()


def test_test_photos_choose_nothing(photos, tiny, tmp_path):
    swapped = write_set(tmp_path / "swapped")
    (swapped / "test" / "red").rename(swapped / "test" / "pink")
    (swapped / "test" / "blue").rename(swapped / "test" / "red")
    honest = fieldmark.train(photos, tmp_path / "a", method="protoreg-lp", **tiny["cnn"])
    misled = fieldmark.train(swapped, tmp_path / "b", method="protoreg-lp", **tiny["cnn"])
    assert misled.model_path.read_bytes() == honest.model_path.read_bytes()
    assert misled.metrics["test"]["top1"] <= 1 / 3 < honest.metrics["test"]["top1"]


def test_training_leaves_the_callers_random_state_alone(photos, tiny, tmp_path):
    before = torch.get_rng_state()
    run = fieldmark.train(photos, tmp_path, method="protoreg-lp", **tiny["vit"])
    assert torch.equal(torch.get_rng_state(), before)
    last = json.loads((run.folder / "history.json").read_text())["epochs"][-1]
    assert last["loss"].keys() == {"ce", "aggr", "sep"}


def test_running_out_of_memory_on_any_rank_gives_one_message(photos, tiny, tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import fieldmark, torch\n"
        "class Greedy(fieldmark.Method):\n"
        "    def forward(self, batch):\n"
        "        if torch.distributed.get_rank() == 1:\n"
        "            raise torch.OutOfMemoryError('CUDA out of memory.')\n"
        "        return {'ce': self.ce(self.net(batch.images), batch.labels)}\n"
    )
    method = f"{tmp_path / 'greedy.py'}:Greedy"
    with pytest.raises(fieldmark.FieldmarkError, match=r"^The device ran out of memory.*size\.$"):
        fieldmark.train(photos, tmp_path / "run", method=method, devices=2, **tiny["cnn"])
