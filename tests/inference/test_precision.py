"""Tests the resolution of `precision=auto`."""

from unittest.mock import patch

import pytest
import torch

from ledom.inference.loader import resolve_precision


@pytest.mark.parametrize(
    ("devices", "expected"), [("cpu", "fp32"), ("cuda:0", "bf16"), ("cuda:1", "fp32"), ("cuda:0,cuda:1", "fp32")]
)
def test_auto_is_bf16_only_if_every_device_supports_it_natively(devices, expected):
    capabilities = (9, 0), (7, 0)  # H100 and V100
    with patch.object(torch.cuda, "get_device_capability", lambda device: capabilities[device.index]):
        assert resolve_precision("auto", [torch.device(name) for name in devices.split(",")]) == expected
