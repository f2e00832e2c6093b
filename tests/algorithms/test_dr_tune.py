import torch
from torch.nn.functional import cross_entropy, normalize

from fieldmark.algorithms.dr_tune import DRTune, DRTuneOptions, shift_classes
from tests.support import tiny_net, tiny_task


def centre(rows, direction):
    shares = torch.stack([row @ direction / direction.norm() for row in rows]).softmax(0)
    return sum(share * row for share, row in zip(shares, rows, strict=True))


def test_each_class_lands_on_its_weighted_centre_and_keeps_its_shape():
    torch.manual_seed(0)
    labels = torch.tensor([0, 3, 0, 1, 3, 0])  # class 1 has one row, class 2 none
    rotated, current = normalize(torch.randn(2, 6, 5), dim=2)
    head = torch.randn(4, 5)
    moved = shift_classes(rotated, current, labels, head)
    for label in (0, 1, 3):
        own = labels == label
        expected = rotated[own] - rotated[own].mean(0) + centre(current[own], head[label])
        torch.testing.assert_close(moved[own], expected)


def ready(**options):
    torch.manual_seed(0)
    method = DRTune(tiny_net(), DRTuneOptions(**options), tiny_task()).eval()
    method.setup()
    return method.train()


def test_the_banks_start_as_pretrained_features_with_their_labels():
    method = ready(bank_size=7)
    pretrained, current = method.bank.rows.unbind(1)
    photos = method.task.train
    distances = (pretrained[:, None] - normalize(method.original(photos.images))).norm(dim=2)
    assert distances.amin(1).max() < 1e-5
    assert len(distances.argmin(1).unique()) == 7
    assert torch.equal(method.bank.labels, photos.labels[distances.argmin(1)])
    assert torch.equal(pretrained, current)


def test_the_bank_term_matches_a_loop_and_trains_the_head_alone():
    method = ready(weight=0.5)
    net, batch = method.net, next(method.task.train.batches(4))
    method.bank.rows.copy_(normalize(torch.randn_like(method.bank.rows), dim=2))
    method.rotation.copy_(torch.linalg.qr(torch.randn_like(method.rotation)).Q)
    (pretrained, current), labels = method.bank.rows.clone().unbind(1), method.bank.labels.clone()

    fast = method(batch)["bank"]

    with torch.no_grad():
        features = net.features(batch.images)
        moved = torch.stack([method.rotation @ (p - pretrained.mean(0)) for p in pretrained])
        for label in range(3):
            own = labels == label
            moved[own] += centre(current[own], net.head.weight[label]) - moved[own].mean(0)
        moved *= features.norm(dim=1).mean() / moved.norm(dim=1, keepdim=True)
    slow = 0.5 * 12 / 8 * cross_entropy(net.head(moved), labels)
    torch.testing.assert_close(fast, slow)
    fast.backward()
    torch.testing.assert_close(net.head.weight.grad, torch.autograd.grad(slow, net.head.weight)[0])
    assert all(weight.grad is None for weight in net.backbone.parameters())

    pushed = torch.stack([normalize(method.original(batch.images)), normalize(features)], 1)
    torch.testing.assert_close(method.bank.rows[:4], pushed)
    assert torch.equal(method.bank.labels[:4], batch.labels)


def test_the_rotation_is_refitted_on_schedule_counting_from_the_run_s_start():
    method = ready(rotate_every=5)
    pretrained = normalize(torch.randn(12, method.net.backbone.dim))
    current = pretrained.roll(1, 1)
    method.bank.rows.copy_(torch.stack([pretrained, current], 1))
    method.before_epoch(3)  # one step an epoch
    method.after_step()
    assert torch.equal(method.rotation, torch.eye(len(method.rotation)))
    method.after_step()
    carried = (pretrained - pretrained.mean(0)) @ method.rotation.T
    torch.testing.assert_close(carried, current - current.mean(0), atol=1e-3, rtol=0)
