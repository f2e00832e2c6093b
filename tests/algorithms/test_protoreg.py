from dataclasses import replace

import pytest
import torch

from fieldmark import Batch, FieldmarkError, protoreg_loss
from fieldmark.algorithms.protoreg import ProtoReg
from fieldmark.algorithms.protoreg_lp import ProtoRegLP
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.lda import LDA
from fieldmark.options import parse_options
from tests.support import tiny_net, tiny_task


def ready(kind, epochs=2, **options):
    task = replace(tiny_task(), epochs=epochs)
    method = kind(tiny_net(), parse_options(kind.Options, options), task).eval()
    if prelude := method.prelude():
        prelude.setup()
    method.setup()
    return method.train(), Batch((task.train.images,), task.train.labels)


def class_means(method, batch, training):
    with torch.no_grad():
        features = method.net.train(training).features(batch.images)
    return torch.stack([features[batch.labels == k].mean(0) for k in range(3)])


def test_prototypes_start_as_the_means_of_raw_pretrained_features():
    method, batch = ready(ProtoReg)
    torch.testing.assert_close(method.bank.prototypes, class_means(method, batch, training=False))
    torch.testing.assert_close(method.net.state_dict(), tiny_net().state_dict(), rtol=0, atol=0)
    assert not list(method.bank.parameters())


@pytest.mark.parametrize("refine", ["bank", "epoch", "step", "none"])
def test_each_kind_of_refinement_moves_the_prototypes_at_its_time(refine):
    method, batch = ready(ProtoReg, refine=refine)
    start = method.bank.prototypes.clone()
    method(batch)  # moves the running statistics, and so the features in eval mode
    encoded = class_means(method, batch, training=False)
    assert not torch.allclose(encoded, start)
    method.train().after_step()
    assert method.net.training
    torch.testing.assert_close(method.bank.prototypes, encoded if refine == "step" else start)
    method.eval().after_epoch()
    expected = {"bank": class_means(method, batch, training=True), "none": start}
    torch.testing.assert_close(method.bank.prototypes, expected.get(refine, encoded))


@pytest.mark.parametrize(
    ("window", "first", "last"),
    [("early", 1, 30), ("middle", 31, 60), ("late", 61, 100), ("all", 1, 100), ("0.1,0.2", 11, 20)],
)
def test_a_term_is_on_in_its_window_alone(window, first, last):
    method, batch = ready(ProtoReg, epochs=100, aggr_window=window)
    features, on = method.net.features(batch.images), []
    for epoch in range(100):
        method.before_epoch(epoch)
        terms = method.terms(features, method.bank.prototypes, batch.labels)
        assert terms["sep"] != 0
        on += [epoch + 1] * bool(terms["aggr"])
    assert on == list(range(first, last + 1))


def test_a_backward_window_is_refused():
    with pytest.raises(FieldmarkError, match="must start before it ends"):
        ready(ProtoReg, sep_window="0.5,0.2")


def test_learnt_prototypes_start_as_a_copy_of_the_bias_free_probe():
    method, batch = ready(ProtoRegLP)
    head = method.net.head
    assert head.bias is None
    assert torch.equal(method.prototypes, head.weight)
    assert (method.net.eval()(batch.images).argmax(1) == batch.labels).all()
    assert method.prototypes in set(method.head_rate_parameters())
    method(batch)["sep"].backward()
    assert method.prototypes.grad.any()
    assert head.weight.grad is None


def test_they_can_start_from_a_solved_head_which_keeps_its_bias():
    method, _ = ready(ProtoRegLP, probe_solver="lda")
    net, train = method.net.eval(), method.task.train
    fold = FoldFeatures(train=LabelledFeatures(train.encode(net.features), train.labels), classes=3)
    solved = [LDA(shrinkage=each).fit(fold) for each in LDA.space["shrinkage"]]
    assert any(
        torch.allclose(method.prototypes, weight, atol=1e-4)
        and torch.allclose(net.head.bias, bias, atol=1e-4)
        for weight, bias in solved
    )


def test_the_head_can_be_random_or_tied_and_the_prototypes_fixed():
    kept, batch = ready(ProtoRegLP)
    renewed, _ = ready(ProtoRegLP, head="random")
    assert torch.equal(renewed.prototypes, kept.prototypes)
    assert not torch.equal(renewed.net.head.weight, kept.prototypes)

    tied, _ = ready(ProtoRegLP, head="tied")
    tied(batch)["aggr"].backward()
    assert tied.net.head.weight.grad.any()

    fixed, _ = ready(ProtoRegLP, refine="none")
    sum(fixed(batch).values()).backward()
    assert fixed.prototypes.grad is None


def test_each_term_takes_its_own_weight():
    method, batch = ready(ProtoReg, aggr_weight=3, sep_weight=7)
    terms, features = method(batch), method.net.features(batch.images)
    aggregation, separation = protoreg_loss(features, method.bank.prototypes, batch.labels)
    torch.testing.assert_close([terms["aggr"], terms["sep"]], [3 * aggregation, 7 * separation])
