import pytest
import torch
from sklearn.linear_model import LogisticRegression

from fieldmark.heads.logistic import fit_logistic


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("l2", [1e-1, 1e-3])
def test_it_matches_scikit_learn(bias, l2):
    rng = torch.Generator().manual_seed(0)
    labels = torch.arange(60) % 4
    features = 7 * (torch.randn(4, 12, generator=rng)[labels] + 2)
    features += 7 * torch.randn(60, 12, generator=rng)
    strength = l2 * features.square().sum(1).mean().item()
    reference = LogisticRegression(C=1 / strength, fit_intercept=bias, tol=1e-10, max_iter=10_000)
    expected = reference.fit(features.double(), labels).predict_proba(features.double())

    weight, offset = fit_logistic(features, labels, 4, l2, bias=bias)
    ours = (features @ weight.T + offset).softmax(1)
    torch.testing.assert_close(ours, torch.tensor(expected).float(), rtol=0, atol=5e-3)
