"""What diffusers users call: a scheduler's step, a norm, and a fused U-Net."""

import pytest
import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler

import dualkern as dk
from dualkern.bench.timing import synchronize
from dualkern.diffusers import DualScheduler
from dualkern.models.unet import build_unet


@pytest.mark.parametrize("kind", [DualScheduler, DDIMScheduler])
@pytest.mark.parametrize("shape", [(1, 4, 64, 64), (8, 4, 128, 128)], ids=str)
def test_scheduler_step(benchmark, device, kind, shape):
    benchmark.group = f"step {shape}"
    scheduler, (out, x) = kind(), torch.randn(2, *shape, device=device)
    scheduler.set_timesteps(50, device)
    t = scheduler.timesteps[10]
    result, _ = benchmark(lambda: (scheduler.step(out, t, x), synchronize(device)))
    assert result.prev_sample.isfinite().all()


def _plain_norm(x, groups, weight, bias):
    return F.silu(F.group_norm(x, groups, weight, bias))


@pytest.mark.parametrize("variant", ["dualkern", "eager", "compile"])
@pytest.mark.parametrize("shape", [(1, 64, 8, 8), (16, 128, 32, 32)], ids=str)
def test_group_norm_silu(benchmark, device, variant, shape):
    benchmark.group = f"norm {shape}"
    norms = {"dualkern": dk.group_norm_silu, "eager": _plain_norm}
    norm = norms.get(variant) or torch.compile(_plain_norm, dynamic=False)
    x = torch.randn(shape, device=device).to(memory_format=torch.channels_last)
    given = x, 32, *torch.randn(2, shape[1], device=device)
    torch.testing.assert_close(norm(*given), _plain_norm(*given), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        benchmark(lambda: (norm(*given), synchronize(device)))


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "diffusers"])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("preset", "batch"), [("tiny", 1), ("tiny", 32), ("cifar10", 4)])
def test_fuse(benchmark, device, fused, backward, preset, batch):
    benchmark.group = f"{preset} at {batch}, {'with backward' if backward else 'forward'}"
    unet = build_unet(preset, 3, 3).to(device, memory_format=torch.channels_last).eval()
    unet, x = dk.fuse(unet) if fused else unet, torch.randn(batch, 3, 32, 32, device=device)

    def call():
        with torch.set_grad_enabled(backward):
            loss = unet(x, 500).sample.square().mean()
        if backward:
            torch.autograd.grad(loss, list(unet.parameters()))
        synchronize(device)
        return loss

    assert benchmark(call).isfinite()
