"""Choosing a device and a precision, with what torch and nvidia-smi would say of a GPU."""

from types import SimpleNamespace

import pytest
import torch

from fieldmark import FieldmarkError
from fieldmark.models import devices
from fieldmark.models.devices import choose_device, split_if_out_of_memory
from fieldmark.models.precision import fastest_precision

V100, T4, GTX_1660 = ("Tesla V100", (7, 0)), ("Tesla T4", (7, 5)), ("GeForce GTX 1660", (7, 5))
P100, RTX_4090, FUTURE = ("Tesla P100", (6, 0)), ("GeForce RTX 4090", (8, 9)), ("New", (13, 0))


@pytest.fixture
def machine(monkeypatch):
    def forget():
        devices._warn_once.cache_clear()
        devices._ask_nvidia_smi.cache_clear()

    def set_up(*gpus, builds=("sm_75", "sm_86", "sm_90a", "sm_120"), smi="", cuda="13.0"):
        def of(device):
            return gpus[getattr(device, "index", device) or 0]

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(builds))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: of(device)[0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: of(device)[1])
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(devices.shutil, "which", lambda name: smi and name)
        answer = SimpleNamespace(stdout=f"{smi}\r\n".encode())
        monkeypatch.setattr(devices.subprocess, "run", lambda *_, **__: answer)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        forget()

    yield set_up
    forget()


@pytest.mark.parametrize(
    ("gpus", "more", "words"),
    [
        ([V100], {}, "no kernels for the Tesla V100"),
        ([FUTURE], {}, "no kernels for the New"),
        ([], {"smi": "Tesla T4, 535.1", "cuda": None}, "without CUDA. To use the Tesla T4"),
        ([], {"smi": "Tesla T4, 535.1"}, "Tesla T4 through driver 535.1. Update the driver"),
    ],
)
def test_an_unusable_gpu_is_named_once_with_the_cause(gpus, more, words, machine, capsys):
    machine(*gpus, **more)
    assert [choose_device().type, choose_device().type] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count(words) == 1
    with pytest.raises(FieldmarkError, match=words):
        choose_device("cuda")


def test_nothing_is_said_without_a_gpu_or_where_the_user_chose(machine, capsys, monkeypatch):
    machine()
    choose_device()
    machine(smi="Tesla T4, 535.1")
    choose_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    choose_device()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("gpus", "more", "expected"),
    [
        ([RTX_4090], {}, "cuda"),
        ([V100, T4], {}, "cuda:1"),
        ([FUTURE], {"builds": ["sm_120", "compute_120"]}, "cuda"),
        ([V100], {"builds": ["gfx90a"]}, "cuda"),
    ],
)
def test_auto_takes_the_first_gpu_that_has_kernels(gpus, more, expected, machine):
    machine(*gpus, **more)
    assert choose_device() == torch.device(expected)


def test_the_precision_is_that_of_the_given_gpu(machine):
    machine(P100, V100, T4, GTX_1660, RTX_4090)
    chosen = [fastest_precision(torch.device("cuda", index)) for index in range(5)]
    assert chosen == ["fp32", "fp16", "fp16", "fp32", "bf16"]


def test_a_batch_is_halved_until_it_fits():
    def at_most(limit):
        def double(rows):
            if len(rows) > limit:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return 2 * rows

        return double

    rows = torch.arange(11)
    assert torch.equal(split_if_out_of_memory(at_most(2), rows), 2 * rows)
    with pytest.raises(torch.OutOfMemoryError):
        split_if_out_of_memory(at_most(0), rows)
