"""Precision, determinism, compilation and launchers."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.engine import distributed, runtime
from fieldmark.engine.runtime import Runtime, RuntimeConfig, launch
from fieldmark.engine.step import TrainStep
from fieldmark.models.backbone import Backbone
from tests.algorithms.test_contract import METHODS, settings_for
from tests.photo_sets import weights_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn


def flags():
    """As Inductor and Fabric read them, which fails if the old and the new ones disagree."""
    return torch.get_float32_matmul_precision(), MATMUL.allow_tf32, CUDNN.allow_tf32


@pytest.mark.parametrize(
    ("precision", "expected"), [("tf32", ("high", True, True)), ("fp32", ("highest", False, False))]
)
def test_tf32_follows_the_precision_for_the_run_alone(precision, expected):
    before = flags(), MATMUL.fp32_precision, CUDNN.conv.fp32_precision
    assert launch(RuntimeConfig(device="cpu", precision=precision), lambda _: flags()) == expected
    assert (flags(), MATMUL.fp32_precision, CUDNN.conv.fp32_precision) == before


def test_a_callers_use_of_the_new_tf32_flags_does_no_harm(request):
    request.addfinalizer(partial(setattr, MATMUL, "fp32_precision", MATMUL.fp32_precision))
    MATMUL.fp32_precision = "tf32"
    assert launch(RuntimeConfig(device="cpu"), lambda _: flags()) == ("highest", False, False)
    assert MATMUL.fp32_precision == "tf32"


def test_prediction_has_no_tf32(trained, photos):
    model, seen = fieldmark.load(trained), []
    for part in (model.bundle.net.backbone, model.bundle.net.head):
        part.register_forward_pre_hook(lambda *_: seen.append(CUDNN.allow_tf32))
    model.predict(photos / "test/red/0.png")
    assert (seen, CUDNN.allow_tf32) == ([False, False], True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cnn", "vit"])
@pytest.mark.parametrize("method", ["ce", "protoreg", "concept-tuning"])
def test_a_deterministic_run_repeats_on_a_gpu(method, kind, photos, tiny, tmp_path):
    more = {"device": "cuda", "precision": "auto", "deterministic": True}
    settings = settings_for(tiny, method, kind, **more)
    first, second = (weights_of(fieldmark.train(photos, tmp_path / n, **settings)) for n in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_deterministic_lasts_for_the_run_and_names_a_kernel_that_is_not(monkeypatch):
    def state(_=None):
        return torch.are_deterministic_algorithms_enabled(), CUDNN.benchmark

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    config = RuntimeConfig(device="cpu", deterministic=True)
    assert launch(config, state) == (True, False)
    assert launch(replace(config, deterministic=False), state) == (False, True)
    with pytest.raises(FieldmarkError, match=r"needs put_.*deterministic=false"):
        launch(config, lambda _: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)))
    assert state() == (False, False)


@pytest.fixture
def scales(monkeypatch):
    """The factor on the loss after each step."""
    seen, step = [], TrainStep.step

    def recording(self, *arguments):
        terms = step(self, *arguments)
        seen.append(self.scaler.get_scale())
        return terms

    monkeypatch.setattr(TrainStep, "step", recording)
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_a_method_takes_steps_in_fp16(method, device, photos, tiny, tmp_path, trainers, scales):
    more = {"device": device, "precision": "fp16", "score_test": False, "epochs": 1}
    kind = "cnn" if method == "stochnorm" else "vit"
    fieldmark.train(photos, tmp_path, **settings_for(tiny, method, kind, **more))
    assert scales[-1] >= 512  # each skipped step halves it, from 1024
    for tensor in trainers[0].method.state_dict().values():
        assert tensor.dtype != torch.float16
        assert tensor.isfinite().all()


def test_fp16_keeps_small_gradients_and_resumes_with_its_scale(
    photos, tiny, tmp_path, interrupt, scales
):
    class Faint(fieldmark.Method):
        def forward(self, batch):  # unscaled, its gradient is below fp16's smallest number
            return {"ce": 1e-8 * self.ce(self.net(batch.images), batch.labels)}

    settings = tiny["vit"] | {"method": Faint, "precision": "fp16", "select": "last"}
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path, **settings)
    saved = torch.load(tmp_path / "checkpoint-tuning.pt")
    assert any(each["exp_avg"].any() for each in saved["optimiser"]["state"].values())

    saved["scaler"]["scale"] = 64.0
    torch.save(saved, tmp_path / "checkpoint-tuning.pt")
    fieldmark.train(photos, tmp_path, **settings)
    assert scales == [1024.0] * 4 + [64.0] * 3


def test_fp16_that_skips_every_step_is_an_error(photos, tiny, tmp_path):
    class Overflowing(fieldmark.Method):
        def forward(self, batch):
            return {"root": (0 * self.net.head.bias.sum()).sqrt()}  # finite, unlike its gradient

    settings = tiny["vit"] | {"method": Overflowing, "precision": "fp16", "steps_per_epoch": 25}
    with pytest.raises(FieldmarkError, match=r"a gradient became NaN.*precision=fp32"):
        fieldmark.train(photos, tmp_path, **settings)


def test_a_failed_compilation_falls_back_unless_it_was_asked_for(monkeypatch):
    tries, compile = [], torch.compile

    def broken(graph, inputs):
        tries.append(graph)
        raise OSError("Python.h: No such file or directory")

    def job(running):
        torch.compiler.reset()
        module = torch.nn.Sequential(torch.nn.ReLU())
        module.forward = lambda rows: rows.relu()
        running.compile(module)
        return module(torch.ones(1)).item()

    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=broken))
    assert launch(RuntimeConfig(device="cpu"), job) == 1
    assert tries
    with pytest.raises(FieldmarkError, match=r"Python\.h.*compile=off"):
        launch(RuntimeConfig(device="cpu", compile="on"), job)


def test_auto_compiles_only_with_pythons_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "find_spec", lambda name: True)
    monkeypatch.setattr(runtime.shutil, "which", lambda name: name)
    monkeypatch.setattr(runtime.sysconfig, "get_path", lambda name: tmp_path)
    running = Runtime(RuntimeConfig(device="cpu"))
    running.device = torch.device("cuda")
    assert not running.should_compile(10**7)
    (tmp_path / "Python.h").touch()
    assert running.should_compile(10**7)


def test_passes_without_gradient_shrink_to_fit_the_memory(photos, tiny, tmp_path, monkeypatch):
    forward = Backbone.forward

    def cramped(self, images):
        if len(images) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, images)

    monkeypatch.setattr(Backbone, "forward", cramped)
    settings = tiny["vit"] | {"method": "ce", "batch_size": 6, "accumulate": 3}
    run = fieldmark.train(photos, tmp_path, **settings)
    assert run.metrics["counts"] == {"train": 18, "val": 3, "test": 9}


@pytest.fixture
def srun(monkeypatch):
    """The variables of `srun -n 2`, and a Fabric that is built but starts nothing."""
    variables = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "NTASKS": 2, "NNODES": 1}
    variables |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0}
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", {**os.environ, **environment})
    monkeypatch.setattr(distributed.Fabric, "launch", lambda self, job: self)


def test_srun_needs_no_tasks_per_node(srun):
    fabric = launch(RuntimeConfig(device="cpu"), print)
    fabric.strategy.cluster_environment.validate_settings(num_devices=2, num_nodes=1)
    assert fabric.world_size == 2


@pytest.mark.parametrize(("tasks", "layout"), [("5", ""), ("4", "3,1")])
def test_uneven_nodes_are_refused(tasks, layout, srun):
    os.environ.update(SLURM_STEP_NUM_TASKS=tasks, SLURM_STEP_NUM_NODES="2")
    os.environ.update(SLURM_STEP_TASKS_PER_NODE=layout)
    with pytest.raises(FieldmarkError, match="--ntasks-per-node"):
        launch(RuntimeConfig(device="cpu"), print)


def test_a_gpu_for_each_task_is_refused_with_sruns_own_flag(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(FieldmarkError, match="--gpus-per-node in place of --gpus-per-task"):
        distributed.launch_ranks(torch.device("cuda"), "srun", 1, 4, print)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_there_is_no_nccl(has_nccl, backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(
        distributed, "Fabric", lambda strategy, **_: SimpleNamespace(launch=lambda job: strategy)
    )
    strategy = distributed.launch_ranks(torch.device("cuda"), "torchrun", 1, 2, print)
    assert strategy.process_group_backend == backend


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_as_one_does(photos, tiny, tmp_path):
    settings = tiny["vit"] | {"method": "protoreg", "optimizer": "sgd", "lr": 0.01, "batch_size": 6}
    settings["device"] = "cuda"
    one, two = (fieldmark.train(photos, tmp_path / str(n), devices=n, **settings) for n in (1, 2))
    torch.testing.assert_close(weights_of(two), weights_of(one), rtol=0, atol=1e-4)
