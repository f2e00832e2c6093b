"""Linear layers that run as convolutions give the results of linear layers."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from fieldmark.models import onednn


@given(
    shape=st.sampled_from([(), (0,), (3,), (128,), (5, 40), (2, 9, 11)]),
    inputs=st.integers(1, 9),
    outputs=st.integers(1, 9),
    has_bias=st.booleans(),
    is_strided=st.booleans(),
)
def test_the_result_is_that_of_a_linear_layer(shape, inputs, outputs, has_bias, is_strided):
    rng = torch.Generator().manual_seed(0)
    rows = torch.randn(*shape, 2 * inputs, generator=rng)
    rows = rows[..., ::2] if is_strided else rows[..., :inputs].contiguous()
    weight = torch.randn(outputs, inputs, generator=rng)
    bias = torch.randn(outputs, generator=rng) if has_bias else None
    with onednn.LinearAsConvolution():
        found = linear(rows, weight, bias=bias)
    torch.testing.assert_close(found, linear(rows, weight, bias))
    assert found.is_contiguous()  # models call `view` on it


@pytest.mark.parametrize(
    ("name", "avx512", "device", "calls"),
    [
        ("AMD EPYC", True, "cpu", 1),
        ("AMD EPYC", False, "cpu", 0),
        ("Intel Xeon", True, "cpu", 0),
        ("AMD EPYC", True, "cuda", 0),
    ],
)
def test_only_amd_processors_with_avx512_use_it(name, avx512, device, calls, monkeypatch):
    monkeypatch.setattr(
        "torch.cpu.get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512}
    )
    with (
        patch.object(onednn, "conv2d", wraps=onednn.conv2d) as convolution,
        onednn.fast_linear_layers(torch.device(device)),
    ):
        torch.nn.Linear(4, 3)(torch.ones(200, 4))
    assert convolution.call_count == calls
