import pytest
import torch

from fieldmark.algorithms.ce import CE
from fieldmark.engine.optimiser import OptimConfig, build_optimiser
from tests.support import tiny_net, tiny_task


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 50)),
        ("step", lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [12, 24])),
    ],
)
def test_schedules_match_torchs(schedule, reference):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, ours = reference(optimiser), OptimConfig(schedule=schedule, warmup=0)
    for step in range(50):
        assert ours.lr_factor(step, 50) == pytest.approx(scheduler.get_last_lr()[0])
        optimiser.step()
        scheduler.step()


def test_warm_up_rises_evenly_to_the_full_rate():
    factors = [OptimConfig(warmup=0.3).lr_factor(step, 10) for step in range(4)]
    assert factors == pytest.approx([0.25, 0.5, 0.75, 1])


def test_fused_sgd_on_channels_last_equals_the_papers_plain_sgd():
    task, plain = tiny_task(), tiny_net()
    fast = CE(tiny_net(), None, task).to(memory_format=torch.channels_last)
    settings = OptimConfig(optimizer="sgd", lr=1e-3, head_lr=1e-2, weight_decay=0.1)
    groups = [
        {"params": plain.backbone.parameters()},
        {"params": plain.head.parameters(), "lr": 0.01},
    ]
    reference = torch.optim.SGD(groups, 1e-3, momentum=0.9, nesterov=True, weight_decay=0.1)
    for net, optimiser in ((plain, reference), (fast.net, build_optimiser(fast, settings))):
        for step in range(3):
            optimiser.zero_grad()
            learners = net.parameters() if step else net.head.parameters()  # some join late
            sum(parameter.pow(3).sum() for parameter in learners).backward()
            optimiser.step()
    torch.testing.assert_close(fast.net.state_dict(), plain.state_dict())
