"""What every registered method promises, on a tiny CNN and a tiny ViT."""

import json
import math
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fieldmark
from fieldmark.algorithms.registry import BUILT_IN, find_method
from fieldmark.config.overrides import SETTINGS
from fieldmark.options import parse_options
from tests.photo_sets import weights_of

METHODS = list(BUILT_IN)
REFUSED = [("stochnorm", "vit")]
CASES = [(m, kind) for m in METHODS for kind in ("cnn", "vit") if (m, kind) not in REFUSED]
every_case = pytest.mark.parametrize(("method", "kind"), CASES)

WITHOUT_LORA = ["scratch", "probe", "l2-sp", "regsl"]
# Each method with LoRA on one kind: the ViT takes the cache's way, where the method allows it.
ON_CNN = ("stochnorm", "delta", "bi-tuning", "lp-ft")
LORA_CASES = [(m, "cnn" if m in ON_CNN else "vit") for m in METHODS if m not in WITHOUT_LORA]
LORA = {"adapter": "lora", "lora_rank": 2}

BY_RANK = """
import torch, fieldmark

class ByRank(fieldmark.Method):
    def forward(self, batch):
        self.log("rank", rank := torch.distributed.get_rank())
        if rank:
            self.log("second only", 7)
        return {"ce": self.ce(self.net(batch.images), batch.labels)}
"""

# So that these take steps, which can be interrupted and shared among ranks.
STEPPING = {"probe": {"probe_solver": "epochs", "probe_patience": 0}}

# Between them, the two kinds take both ways through the loop.
PATHS = {"cnn": {}, "vit": {"blocks": 2, "cached_views": 2, "accumulate": 2}}

LONG_ENOUGH = {"epochs": 2, "steps_per_epoch": 8, "batch_size": 18, "lr": 3e-4, "head_lr": 1e-2}

AS_CE = {
    "protoreg": {"aggr_weight": 0, "sep_weight": 0},
    "concept-tuning-rare": {"image_weight": 0, "patch_weight": 0},
    "l2-sp": {"weight": 0, "head_weight": 0},
    "delta": {"weight": 0, "head_weight": 0},
    "bss": {"weight": 0},
    "stochnorm": {"p": 1},
    "co-tuning": {"weight": 0},
    "regsl": {"radius": math.inf, "head_radius": math.inf},
    "bi-tuning": {"contrast_weight": 0},
    "core-tuning": {"weight": 0, "mix_weight": 0},
    "robust-ft": {"weight": 0},
    "dr-tune": {"weight": 0},
}
CHANGES_MORE_THAN_THE_LOSS = {"ce", "scratch", "probe", "lp-ft", "protoreg-lp", "concept-tuning"}


def settings_for(tiny, method, kind, **more):
    # The last epoch, or a comparison might see only the first.
    last = {"method": method, "select": "last"}
    return tiny[kind] | PATHS[kind] | last | STEPPING.get(method, {}) | more


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_registry_holds_all_eighteen():
    assert len(fieldmark.methods()) - 1 == len(METHODS) == 18
    assert AS_CE.keys() | CHANGES_MORE_THAN_THE_LOSS == set(METHODS)


@pytest.mark.parametrize("method", BUILT_IN)
def test_options_are_described_and_the_space_is_valid(method):
    (listed,) = fieldmark.methods(method)
    assert listed["summary"]
    assert all(option["help"] for option in listed["options"].values())
    assert not listed["options"].keys() & {
        *SETTINGS,
        "out",
        "config",
        "quiet",
        "overwrite",
    }
    for name, values in listed["space"].items():
        for value in values:
            assert (
                getattr(parse_options(find_method(method)[1].Options, {name: value}), name) == value
            )


def test_the_engine_names_no_method():
    engine = Path(fieldmark.__file__).parent / "engine"
    source = "".join(path.read_text() for path in engine.glob("*.py"))
    for method in METHODS:
        assert f'"{method}"' not in source
        assert f"import {BUILT_IN[method]}" not in source


@every_case
def test_it_learns_and_its_file_predicts_as_it_did(method, kind, photos, tiny, tmp_path, trainers):
    run = fieldmark.train(photos, tmp_path, method=method, **tiny[kind] | LONG_ENOUGH)
    assert run.metrics["test"]["top1"] == 1
    (done,) = trainers
    saved = fieldmark.load(run).bundle.net
    images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(saved(images), done.net.eval()(images), rtol=1e-4, atol=1e-4)


@every_case
def test_a_resumed_run_equals_an_unbroken_one(
    method, kind, photos, tiny, tmp_path, trainers, interrupt, capsys
):
    settings = settings_for(tiny, method, kind)
    whole = fieldmark.train(photos, tmp_path / "whole", **settings)
    interrupt(5)  # three steps an epoch
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path / "broken", **settings)
    halfway = torch.load(tmp_path / "broken" / "checkpoint-tuning.pt")["method"]
    resumed = fieldmark.train(photos, tmp_path / "broken", **settings)

    assert "Resuming tuning after epoch 1" in capsys.readouterr().err
    assert not torch.equal(halfway["net.head.weight"], weights_of(resumed)["head.weight"])
    assert_identical(weights_of(resumed), weights_of(whole))
    assert_identical(*(done.method.state_dict() for done in trainers))


@pytest.mark.parametrize(("method", "kind"), LORA_CASES)
def test_with_lora_it_resumes_and_saves_low_rank_changes_in_a_plain_file(
    method, kind, photos, tiny, tmp_path, interrupt
):
    settings = settings_for(tiny, method, kind, **LORA)
    whole = weights_of(fieldmark.train(photos, tmp_path / "whole", **settings))
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path / "broken", **settings)
    assert_identical(weights_of(fieldmark.train(photos, tmp_path / "broken", **settings)), whole)

    start = load_file(settings["backbone"])
    tuned = {k.removeprefix("backbone.model."): v for k, v in whole.items() if "backbone." in k}
    assert tuned.keys() == {key for key in start if not key.startswith(("head.", "fc."))}
    changes = [
        tuned[key] - start[key]
        for key in tuned
        if not key.endswith(("running_mean", "running_var", "num_batches_tracked"))
        and not torch.equal(tuned[key], start[key])
    ]
    assert changes
    for change in changes:  # no bias and no norm is among them
        assert torch.linalg.matrix_rank(change.flatten(1), atol=1e-6) <= LORA["lora_rank"]


@pytest.mark.parametrize("method", WITHOUT_LORA)
def test_lora_is_refused_where_it_makes_no_sense(method, photos, tiny, tmp_path):
    with pytest.raises(fieldmark.FieldmarkError, match=f"{method} cannot be used with adapter"):
        fieldmark.train(photos, tmp_path / "run", method=method, **tiny["vit"] | LORA)
    assert not (tmp_path / "run").exists()


@every_case
def test_bf16_stays_finite(method, kind, photos, tiny, tmp_path, trainers):
    fieldmark.train(photos, tmp_path, **settings_for(tiny, method, kind, precision="bf16"))
    (done,) = trainers
    assert done.loop.runtime.bf16
    assert all(map(math.isfinite, done.state.history[-1]["loss"].values()))
    for tensor in done.method.state_dict().values():
        assert tensor.dtype != torch.bfloat16
        assert tensor.isfinite().all()


@pytest.fixture(scope="module")
def two_ranks(photos, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = {f"{m}-{k}": settings_for(tiny, m, k, data=str(photos)) for m, k in CASES}
    cases["lora-vit"] = cases["bi-tuning-vit"] | LORA | {"mixup": 0.4, "randaugment": True}
    (folder / "own.py").write_text(BY_RANK)
    cases["logged"] = cases["ce-cnn"] | {"method": f"{folder}/own.py:ByRank"}
    (folder / "cases.json").write_text(json.dumps(cases))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = Path(__file__).with_name("rank_script.py")
    subprocess.run([*torchrun, *address, script, folder], check=True, timeout=900)
    return folder


@pytest.mark.parametrize(("method", "kind"), [*CASES, ("lora", "vit")])
@pytest.mark.xdist_group("ranks")
def test_two_ranks_end_with_identical_weights_and_buffers(method, kind, two_ranks):
    assert_identical(*(torch.load(two_ranks / f"{method}-{kind}-{rank}.pt") for rank in (0, 1)))


@pytest.mark.xdist_group("ranks")
def test_logged_values_are_averaged_over_ranks_that_log_different_names(two_ranks):
    logged = fieldmark.Run(two_ranks / "logged").history[-1]["logged"]
    assert logged == {"rank": 0.5, "second only": 7}


@pytest.mark.parametrize(("method", "kind"), [case for case in CASES if case[0] in AS_CE])
def test_without_its_term_it_equals_ce(method, kind, photos, tiny, tmp_path):
    plain = {"optimizer": "sgd", "weight_decay": 0, "lr": 1e-3, "epochs": 1}

    def weights(name, **more):
        settings = settings_for(tiny, name, kind, **plain, **more)
        return weights_of(fieldmark.train(photos, tmp_path / name, **settings))

    tolerance = 1e-5 if "cached_views" in PATHS[kind] else 1e-6  # the cache rounds to 16 bits
    torch.testing.assert_close(
        weights(method, **AS_CE[method]), weights("ce"), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("method", ["stochnorm", "co-tuning"])
def test_an_unsuitable_backbone_is_refused_before_any_work(method, photos, tiny, tmp_path):
    weights = load_file(tiny["vit"]["backbone"])
    settings = {"backbone": tmp_path / "headless.safetensors"}
    save_file({k: v for k, v in weights.items() if not k.startswith("head.")}, settings["backbone"])
    with pytest.raises(fieldmark.FieldmarkError, match=r"needs a backbone .* resnet50\.a1_in1k"):
        fieldmark.train(photos, tmp_path / "run", method=method, **tiny["vit"] | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@every_case
def test_it_trains_on_a_gpu(method, kind, photos, tiny, tmp_path):
    settings = tiny[kind] | LONG_ENOUGH | {"device": "cuda", "precision": "auto"}
    run = fieldmark.train(photos, tmp_path, method=method, **settings)
    assert fieldmark.evaluate(fieldmark.load(run, device="cpu"), photos)["top1"] == 1
