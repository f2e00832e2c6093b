from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from fieldmark.algorithms.base import Batch, NoOptions
from fieldmark.algorithms.bi_tuning import BiTuning
from fieldmark.algorithms.ce import CE
from fieldmark.algorithms.concept_tuning import ConceptTuning
from fieldmark.algorithms.concept_tuning_rare import ConceptTuningRare, channel_gaps
from fieldmark.errors import FieldmarkError
from fieldmark.models.net import Net
from fieldmark.options import parse_options
from tests.support import tiny_net, tiny_task


def build(kind, backbone="cnn", classes=3, **options):
    torch.manual_seed(0)
    at_once = {} if kind is BiTuning else {"contrast_ramp": 0}
    options = parse_options(kind.Options, {"keys": 2} | at_once | options)
    return kind(tiny_net(backbone, classes), options, tiny_task(classes))


def batch_for(method, count=4, side=32):
    generator = torch.Generator().manual_seed(1)
    views = tuple(torch.randn(count, 3, side, side, generator=generator) for _ in method.views)
    return Batch(views, torch.arange(count) % method.task.classes)


def gradients(loss, module):
    return torch.autograd.grad(
        loss, list(module.parameters()), retain_graph=True, materialize_grads=True
    )


def drifted(method):
    """Move the key encoder away from the query, so that a test can tell which made a key."""
    with torch.no_grad():
        for parameter in method.key_encoder.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return method.key_encoder.module


def slow_contrast(anchors, own, keys, labels):
    losses = []
    for anchor, mine, label in zip(anchors, own, labels, strict=True):
        total = sum((anchor @ key / 0.07).exp() for key in [mine, *keys.flatten(0, 1)])
        shares = [(anchor @ key / 0.07).exp() / total for key in [mine, *keys[label]]]
        losses.append(-torch.stack(shares).log().mean())
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("kind", "zeros"),
    [
        (BiTuning, {"contrast_weight": 0}),
        (ConceptTuningRare, {"image_weight": 0, "patch_weight": 0}),
    ],
)
def test_zero_weights_equal_ce(kind, zeros):
    method, plain = build(kind, **zeros), CE(tiny_net(), NoOptions(), tiny_task())
    assert method.views == plain.views
    for one in (method, plain):
        sum(one(batch_for(one)).values()).backward()
        torch.optim.SGD(one.parameters(), 0.1).step()
        one.after_step()
    assert_close(method.net.state_dict(), plain.net.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("backbone", ["cnn", "vit"])
@pytest.mark.parametrize(
    ("kind", "options", "terms", "views"),
    [
        (BiTuning, {}, "projector classifier", 2),
        (BiTuning, {"contrasts": "projector"}, "projector", 2),
        (BiTuning, {"contrasts": "classifier"}, "classifier", 2),
        (ConceptTuningRare, {"patch_weight": 0}, "image", 2),
        (ConceptTuningRare, {"image_weight": 0, "patches": 1}, "patch", 3),
        (ConceptTuningRare, {"channels": "spread", "match": "emd"}, "image patch", 4),
        (ConceptTuning, {"bottleneck": 8}, "plain_ce kl image patch", 4),
        (ConceptTuning, {"merge": "sum", "kl_weight": 0, "patch_weight": 0}, "plain_ce image", 2),
    ],
)
def test_two_photos_of_two_classes_train(backbone, kind, options, terms, views):
    method = build(kind, backbone, 2, **options)
    assert len(method.views) == views
    for _ in range(2):  # empty queues, then partly filled ones
        losses = method(batch_for(method, 2))
        sum(losses.values()).backward()
        method.after_step()
    assert set(losses) == {"ce", *terms.split()}
    assert all(0 < loss < torch.inf for loss in losses.values())
    assert all(parameter.grad.isfinite().all() for parameter in method.net.parameters())


def test_bi_tuning_matches_loops():
    method = build(BiTuning, "vit", queue_init="random", contrast_weight=0.5)
    key_net, before, batch = drifted(method), deepcopy(method), batch_for(method)
    terms, net = method(batch), method.net
    features, key_features = net.backbone(batch.views[0]), key_net.backbone(batch.views[1])
    keys = normalize(key_net.head(key_features))
    extended = normalize(torch.cat([features, torch.ones(4, 1)], 1))
    weights = normalize(torch.cat([net.head.weight, net.head.bias[:, None]], 1)).detach()
    expected = {
        "projector": (normalize(method.projector(features)), keys, before.projection_queue.keys),
        "classifier": (weights[batch.labels], extended, before.feature_queue.keys),
    }
    trained = nn.ModuleList([net, method.projector])
    for name, inputs in expected.items():
        slow = 0.5 * slow_contrast(*inputs, batch.labels)
        assert_close(terms[name], slow)
        assert_close(
            gradients(terms[name], trained), gradients(slow, trained), atol=1e-4, rtol=1e-3
        )
    assert_close(method.projection_queue.keys[:, 0], keys[:3])
    extended_keys = normalize(torch.cat([key_features, torch.ones(4, 1)], 1))
    assert_close(method.feature_queue.keys[:, 0], extended_keys[:3])
    assert set(method.head_rate_parameters()) == set(net.head.parameters())


@pytest.mark.parametrize("ib_kl", ["released", "exact"])
def test_the_full_methods_image_terms_match_their_formulas(ib_kl):
    options = {"patch_weight": 0, "image_weight": 2, "queue_init": "random", "ib_kl": ib_kl}
    method = build(ConceptTuning, "vit", bottleneck=8, **options)
    net, batch, queued = method.net, batch_for(method), method.image_queue.keys.clone()
    key_net = drifted(method)
    torch.manual_seed(2)
    terms = method(batch)
    torch.manual_seed(2)
    mean, deviation = net.neck.distribution(net.backbone.encode(batch.images).map)
    logits, keys = method.plain_head(net.backbone(batch.images)), key_net(batch.views[1])
    code = Normal(mean, deviation.exp() if ib_kl == "released" else deviation)
    expected = {
        "ce": cross_entropy(net.head(mean + deviation * torch.randn(4, 8)), batch.labels),
        "plain_ce": cross_entropy(logits, batch.labels),
        "kl": 5e-3 * kl_divergence(code, Normal(0, 1)).sum(1).mean(),
        "image": 2
        * slow_contrast(normalize(logits), normalize(keys).detach(), queued, batch.labels),
    }
    assert_close(terms, expected)
    both = (gradients(sum(each.values()), net) for each in (terms, expected))
    assert_close(*both, atol=1e-3, rtol=1e-3)


def test_patches_train_the_backbone_only_and_leave_its_statistics():
    method = build(ConceptTuningRare, image_weight=0, queue_init="random")
    batch, plain, key_encoder = batch_for(method, 2, 64), tiny_net(), deepcopy(method.key_encoder)
    loss = method(batch)["patch"]
    plain(batch.images)
    assert_close(method.net.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert_close(method.key_encoder.state_dict(), key_encoder.state_dict(), atol=0, rtol=0)
    assert not any(gradient.any() for gradient in gradients(loss, method.net.head))
    assert all(gradient.any() for gradient in gradients(loss, method.net.backbone))


def test_patches_sit_on_the_peaks_of_the_most_neutral_channels():
    method = build(ConceptTuningRare, "vit", patches=3)
    net, batch = method.net, batch_for(method, 2, 64)
    crops = method.cut_patches(net, batch.images, batch.labels)
    maps, pooled = net.backbone.encode(batch.images)
    for i, label in enumerate(batch.labels):
        rival = max((c for c in range(3) if c != label), key=lambda c: net.head(pooled)[i, c])
        channels = (net.head.weight[label] - net.head.weight[rival]).abs().argsort()[:3]
        for crop, channel in zip(crops[i], channels, strict=True):
            top, left = ([0, 8, 24, 32][cell] for cell in divmod(int(maps[i, channel].argmax()), 4))
            assert torch.equal(crop, batch.images[i, :, top : top + 32, left : left + 32])
    net.backbone.any_size = False
    assert method.cut_patches(net, batch.images, batch.labels).shape == (2, 3, 3, 64, 64)


def test_a_layer_after_pooling_is_crossed_by_its_gradient():
    torch.manual_seed(0)
    net = tiny_net().eval()
    layer = nn.Linear(net.backbone.dim, 5)
    net.backbone.model.fc, net.backbone.dim = layer, 5
    net = Net(net.backbone, nn.Linear(5, 2)).requires_grad_(False)
    maps, gaps = channel_gaps(net, torch.randn(1, 3, 64, 64), torch.tensor([1]), 1)
    weights = net.head.weight @ layer.weight
    assert_close(gaps[0] * maps[0, 0].numel(), weights[1] - weights[0])


@pytest.mark.parametrize("kind", [BiTuning, ConceptTuningRare, ConceptTuning])
def test_the_key_encoder_follows_once_a_step(kind):
    method = build(kind, key_momentum=0.75)
    before = deepcopy(method.key_encoder)
    for parameter in method.parameters():
        parameter.data += parameter.requires_grad
    method.after_step()
    for old, new in zip(before.parameters(), method.key_encoder.parameters(), strict=True):
        assert_close(new, old + 0.25)


def test_validation_is_deterministic_and_scores_both_heads():
    method = build(ConceptTuning).eval()
    images = batch_for(method).images
    expected = {"net": method.net(images), "plain": tiny_net().eval()(images)}
    assert_close(method.validation_logits(images), expected, atol=0, rtol=0)


def test_a_queue_too_large_for_memory_is_refused():
    task = replace(tiny_task(), classes=2000)
    options = ConceptTuningRare.Options(image_weight=0, keys=40)
    with pytest.raises(FieldmarkError, match="Lower the option keys"):
        ConceptTuningRare(tiny_net(), options, task)


@pytest.mark.parametrize("kind", [BiTuning, ConceptTuning])
def test_losses_stay_in_float32_under_autocast(kind):
    method = build(kind, "vit", queue_init="random")
    with torch.autocast("cpu", torch.bfloat16):
        terms = method(batch_for(method, 2))
    assert all(term.dtype == torch.float32 and term.isfinite() for term in terms.values())
    last = list(terms.values())[-1]
    assert all(gradient.any() for gradient in gradients(last, method.net.backbone))


def test_the_contrasts_rise_to_their_full_weight_over_the_ramp():
    ramped, full = (build(ConceptTuningRare, patch_weight=0, contrast_ramp=n) for n in (4, 0))
    for share in (1 / 16, 4 / 16, 9 / 16, 1, 1):
        batch = batch_for(full)
        assert_close(ramped(batch)["image"], share * full(batch)["image"])
        for method in (ramped, full):
            method.after_step()


@pytest.mark.parametrize("channels", ["supplement", "spread"])
def test_the_patch_term_matches_a_loop(channels):
    options = {"match": "emd", "patches": 3, "patch_weight": 0.5, "channels": channels}
    method = build(ConceptTuningRare, "vit", image_weight=0, queue_init="random", **options)
    net, key_net, batch = method.net, drifted(method), batch_for(method, 2, 64)
    queued = method.patch_queue.keys.clone()
    _, query_view, key_view = batch.views
    chooser = net if channels == "supplement" else key_net
    query_crops = method.cut_patches(chooser, query_view, batch.labels)
    key_crops = method.cut_patches(key_net, key_view, batch.labels)

    losses = []
    for mine, theirs, label in zip(query_crops, key_crops, batch.labels, strict=True):
        query, own = normalize(net(mine)), normalize(key_net(theirs))

        def score(key, query=query):
            cosines = query @ key.T
            return ((method.matcher.plan(cosines) * cosines).sum() / 0.07).exp()

        total = sum(map(score, [own, *queued.flatten(0, 1)]))
        losses += [-(score(key) / total).log() for key in [own, *queued[label]]]
    slow, fast = 0.5 * torch.stack(losses).mean(), method(batch)["patch"]
    assert_close(fast, slow, atol=1e-4, rtol=1e-3)
    assert_close(gradients(fast, net.backbone), gradients(slow, net.backbone), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("steps", "classes", "batch_size", "options", "keys", "ramp"),
    [
        (5, 1000, 16, {}, 1, 0),
        (104, 50, 16, {}, 3, 10),
        (200, 50, 16, {}, 6, 20),
        (2000, 50, 16, {}, 40, 50),
        (20_000, 200, 48, {}, 40, 50),
        (200, 50, 16, {"key_momentum": 1}, 40, 20),
        (200, 50, 16, {"keys": 70, "contrast_ramp": 0}, 70, 0),
    ],
)
def test_the_queue_and_the_ramp_follow_the_run(steps, classes, batch_size, options, keys, ramp):
    sizes = {"classes": classes, "batch_size": batch_size, "epochs": 1, "steps_per_epoch": steps}
    task, options = replace(tiny_task(), **sizes), ConceptTuningRare.Options(**options)
    assert options.queue(task, 1).keys.shape == (classes, keys, 1)
    assert options.ramp_for(task) == ramp


@pytest.mark.parametrize("queue_init", ["probe", "empty", "random"])
@pytest.mark.parametrize("kind", [BiTuning, ConceptTuningRare, ConceptTuning])
def test_only_the_probe_start_fits_the_heads(kind, queue_init):
    method = build(kind, "vit", queue_init=queue_init).eval()
    before, photos = deepcopy(method), method.task.train
    method.setup()
    if queue_init != "probe":
        assert_close(method.state_dict(), before.state_dict(), atol=0, rtol=0)
        return
    assert_close(method.net.backbone.state_dict(), before.net.backbone.state_dict(), atol=0, rtol=0)
    heads = method.validation_logits(photos.images)
    if kind is not BiTuning:
        heads["key"] = method.key_encoder(photos.images)
    assert all(cross_entropy(logits, photos.labels) < 0.1 for logits in heads.values())


def test_enqueue_first_contrasts_the_classifier_with_the_batchs_own_keys():
    method = build(BiTuning, "vit", queue_init="random", enqueue_first=True)
    batch, net = batch_for(method), method.net
    loss = method(batch)["classifier"]
    extended = normalize(torch.cat([net.backbone(batch.images), torch.ones(4, 1)], 1))
    anchors = normalize(torch.cat([net.head.weight, net.head.bias[:, None]], 1))[batch.labels]
    assert_close(loss, slow_contrast(anchors, extended, method.feature_queue.keys, batch.labels))
    assert method.feature_queue.written.tolist() == [4, 3, 3]


def test_separate_patch_batches_have_their_own_statistics():
    method = build(ConceptTuningRare, image_weight=0, patches=2, patch_batches="separate")
    key_net, batch = deepcopy(method.key_encoder.module), batch_for(method, 3, 64)
    method(batch)
    crops = method.cut_patches(key_net, batch.views[-1], batch.labels)
    for nth in range(2):
        expected = normalize(key_net(crops[:, nth]))
        assert_close(method.patch_queue.keys[:, 0, nth], expected, atol=1e-3, rtol=0)


def test_predicting_from_the_backbone_saves_the_class_tokens_head_and_trains_alike():
    usual, kept = (
        build(ConceptTuning, "vit", bottleneck=8, predict_from=source)
        for source in ("bottleneck", "backbone")
    )
    batch, terms = batch_for(usual), []
    for method in (usual, kept):
        torch.manual_seed(2)
        terms.append(method(batch))
    terms[0] |= {"bottleneck_ce": terms[0]["ce"], "ce": terms[0]["plain_ce"]}
    del terms[0]["plain_ce"]
    assert_close(*terms)
    assert_close(kept.net.state_dict(), tiny_net("vit").state_dict())
    heads = usual.eval().validation_logits(batch.images)
    expected = {"net": heads["plain"], "bottleneck": heads["net"]}
    assert_close(kept.eval().validation_logits(batch.images), expected)
    assert len([*kept.head_rate_parameters()]) == len([*usual.head_rate_parameters()])


@pytest.mark.parametrize("predict_from", ["bottleneck", "backbone"])
@pytest.mark.parametrize(
    ("options", "at_head_rate"),
    [
        ({"queue_init": "probe"}, False),
        ({"queue_init": "probe", "bottleneck_rate": "head"}, True),
        ({"queue_init": "probe", "damped": False}, True),
        ({"queue_init": "empty"}, True),  # the first release's default
        ({"queue_init": "random"}, True),  # the paper's recipes
        ({"queue_init": "random", "bottleneck_rate": "backbone"}, False),
    ],
)
def test_the_bottlenecks_rate_follows_its_start(options, at_head_rate, predict_from):
    method = build(ConceptTuning, "vit", bottleneck=8, predict_from=predict_from, **options)
    coded = method.bottleneck_net()
    expected = {*coded.head.parameters(), *method.plain_net().head.parameters()}
    if at_head_rate:
        expected |= set(coded.neck.parameters())
    assert {each for each in method.head_rate_parameters() if each.requires_grad} == expected
