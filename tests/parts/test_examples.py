"""The examples in the public docstrings of `parts/` and `Backbone` run as written."""

import doctest

import pytest
import torch

from fieldmark.models import backbone
from fieldmark.parts import class_queue, patch_matcher, prototypes
from tests.support import tiny_net


@pytest.mark.parametrize("module", [backbone, class_queue, patch_matcher, prototypes])
def test_docstring_examples(module):
    given = {"backbone": tiny_net("vit").backbone, "images": torch.ones(2, 3, 32, 32)}
    results = doctest.testmod(module, extraglobs=given)
    assert results.attempted
    assert not results.failed
