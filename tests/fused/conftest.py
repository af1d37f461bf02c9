import pytest
import torch

from dualkern.models.fused import swap


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _fuse_at_any_size(monkeypatch):
    monkeypatch.setattr(swap, "LEAST", dict.fromkeys(swap.LEAST, 0))


@pytest.fixture
def quick_device(device, target):
    """`device`, without Triton's interpreter, which takes minutes over a network."""
    if target == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    return device
