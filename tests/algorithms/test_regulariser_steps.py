"""What the stay-close methods and the feature regularisers have in common."""

import copy

import pytest
import torch

from fieldmark.algorithms.base import NoOptions
from fieldmark.algorithms.bss import BSS
from fieldmark.algorithms.ce import CE
from fieldmark.algorithms.co_tuning import CoTuning
from fieldmark.algorithms.core_tuning import CoreTuning
from fieldmark.algorithms.delta import Delta
from fieldmark.algorithms.dr_tune import DRTune
from fieldmark.algorithms.l2_sp import L2SP
from fieldmark.algorithms.regsl import RegSL
from fieldmark.algorithms.robust_ft import RobustFT
from fieldmark.algorithms.stochnorm import StochNorm
from tests.support import tiny_net, tiny_task

OFF = {
    L2SP: {"weight": 0, "head_weight": 0},
    Delta: {"weight": 0, "head_weight": 0},
    RegSL: {"radius": torch.inf, "head_radius": torch.inf},
    StochNorm: {"p": 1},
    RobustFT: {"weight": 0},
    BSS: {"weight": 0},
    CoTuning: {"weight": 0},
    CoreTuning: {"weight": 0, "mix_weight": 0},
    DRTune: {"weight": 0, "rotate_every": 1},
}
CASES = [(kind, "cnn") for kind in OFF] + [(kind, "vit") for kind in OFF if kind is not StochNorm]


def step(method, batch, autocast=False):
    method.eval().setup()
    method.train()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        terms = method(batch)
    sum(terms.values()).backward()
    with torch.no_grad():
        for parameter in method.parameters():
            if parameter.grad is not None:
                parameter -= 0.01 * parameter.grad
        method.after_step()
    return terms


@pytest.mark.parametrize(("kind", "backbone"), CASES)
def test_switched_off_a_step_equals_plain_tuning(kind, backbone):
    task = tiny_task()
    batch = next(task.train.batches(6))
    method = kind(tiny_net(backbone), kind.Options(**OFF[kind]), task)
    plain = CE(tiny_net(backbone), NoOptions(), task)
    step(method, batch)
    step(plain, batch)
    # Not to the bit in a ViT, whose last block takes a shorter route when nothing watches it.
    exact = {"atol": 0, "rtol": 0} if backbone == "cnn" else {}
    torch.testing.assert_close(method.net.state_dict(), plain.net.state_dict(), **exact)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in method.modules())


@pytest.mark.parametrize(("kind", "backbone"), CASES)
def test_one_photo_a_class_and_frozen_blocks_stay_finite_in_bf16(kind, backbone):
    torch.manual_seed(0)
    task = tiny_task(classes=5, photos=5)
    net = tiny_net(backbone, classes=5)
    net.backbone.freeze(2)
    method = copy.deepcopy(kind(net, kind.Options(), task)).to(memory_format=torch.channels_last)
    terms = step(method, next(task.train.batches(4)), autocast=True)
    assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
    assert all(value.isfinite().all() for value in method.state_dict().values())
    assert not torch.equal(method.net.head.weight, net.head.weight)


@pytest.mark.parametrize(("kind", "backbone"), [c for c in CASES if not c[0].needs_pixels])
def test_cached_top_blocks_give_the_same_terms_as_pixels(kind, backbone):
    def terms(cached):
        net, task = tiny_net(backbone), tiny_task()
        net.backbone.freeze(1)
        if cached:
            prefix, net.backbone = net.backbone.split(1)
            task.train.images = task.train.encode(prefix)
        torch.manual_seed(0)
        return step(kind(net, kind.Options(), task), next(task.train.batches(6)))

    torch.testing.assert_close(terms(cached=True), terms(cached=False))


@pytest.mark.parametrize(
    ("kind", "weight", "term"),
    [(CoreTuning, "weight", "contrast"), (Delta, "weight", "maps"), (Delta, "head_weight", "head")],
)
def test_a_weight_scales_its_own_term_alone(kind, weight, term):
    def terms(value):
        torch.manual_seed(0)
        task = tiny_task()
        method = kind(tiny_net(), kind.Options(**{weight: value}), task).train()
        return method(next(task.train.batches(8)))

    once, thrice = terms(1.0), terms(3.0)
    assert once[term] > 0
    torch.testing.assert_close(thrice, once | {term: 3 * once[term]})
