"""The inference operators against plain PyTorch, at sizes past their thresholds."""

import pytest
import torch
import torch.nn.functional as F

from ledom.model.operators import linear_for_inference


@pytest.mark.parametrize("out_features", [608, 601])
@pytest.mark.parametrize("shape", [(1,), (2, 1), (1, 3), (5, 7), (128, 1), (1, 129)])
@pytest.mark.parametrize("thread_count", [1, 6])
def test_tiled_linear_equals_functional_linear(shape, out_features, thread_count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(*shape, 256, generator=generator), torch.randn(out_features, 256, generator=generator)
    torch.testing.assert_close(linear_for_inference(x, weight), F.linear(x, weight), atol=1e-4, rtol=0)
