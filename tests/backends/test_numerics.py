import math

import pytest
import torch

import dualkern as dk
from tests.helpers import (
    DTYPES,
    SCHEDULE,
    assert_all_near,
    assert_near,
    every_kernel,
    full,
    leaves,
    one_pixel,
    random_images,
)

NO_SIGNAL = dk.Schedule.from_alphas_cumprod([0.9, 0.5, 0.0])


@pytest.fixture
def at_full_speed(device, target):
    if target in ("triton", "emulated") and device.type == "cpu":
        pytest.skip("too large to emulate")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channel", [0, 3, 6])
def test_nan_survives_the_clip(device, dtype, channel):
    out, x, noise, _ = random_images(device=device, dtype=dtype)
    out[1, channel, 2, 3] = torch.nan
    found = dk.dual_step(out, x, 500, 400, SCHEDULE, clip=1.0).isnan()
    assert found[1, 0, 2, 3] and found.sum() == (3 if channel == 6 else 1)
    assert dk.dual_loss(out, x, noise, 500, SCHEDULE).total.isnan()


def test_an_infinite_estimate_is_clipped(device):
    found = dk.ddim_step(full(math.inf, device), full(0.0, device), 9, -1, SCHEDULE, clip=1.0)
    assert found.item() == -1


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_sixteen_bit_values_round_as_torch_does(device, target, dtype):
    if target == "triton" and device.type == "cpu" and dtype is torch.bfloat16:
        pytest.skip("Triton's interpreter truncates to bfloat16")
    step = 7 if target == "emulated" else 1
    bits = torch.arange(-(2**15), 2**15, step).to(torch.int16)
    every = bits.view(dtype).to(device).view(1, 1, -1)
    midway = (every.float() + every.roll(1).float()) / 2
    all_ones_nan = ((every.view(torch.int16).int() << 31) | 0x7FFFFFFF).view(torch.float32)
    for source, stored in [(every, torch.float32), (midway, dtype), (all_ones_nan, dtype)]:
        zeros = torch.zeros_like(source, dtype=stored)
        found = dk.ddim_step(source, zeros, 0, -1, SCHEDULE, "sample")
        torch.testing.assert_close(found, source.to(stored), rtol=0, atol=0, equal_nan=True)


def test_the_schedule_stays_exact_beside_bfloat16(device):
    model = dk.Denoiser(torch.nn.Identity(), dk.Schedule.linear()).to(torch.bfloat16)
    x0, noise = (full(value, device, dtype=torch.bfloat16) for value in (0.0, 1.0))
    assert dk.q_sample(x0, noise, 0, model.schedule).item() == pytest.approx(0.01, rel=2**-7)


@pytest.mark.parametrize("logit", [-30.0, -17.0, 0.0, 12.0, 17.0, 30.0])
def test_a_saturated_gate_keeps_its_gradient(device, logit):
    out = one_pixel(device, logit).requires_grad_()
    dk.dual_x0(out, full(0.8, device), 999, SCHEDULE).backward()
    a, q = SCHEDULE.alphas_cumprod[999].item(), 1 / (1 + math.exp(logit))
    from_eps, r = (0.8 + 0.25 * math.sqrt(1 - a)) / math.sqrt(a), 1 / (1 + math.exp(-logit))
    wanted = [r, -q * math.sqrt((1 - a) / a), r * q * (0.5 - from_eps)]
    assert out.grad.flatten().tolist() == pytest.approx(wanted, rel=5e-6, abs=0)


@pytest.mark.parametrize(("logit", "wanted"), [(math.inf, 0.5), (1e4, 0.5), (-math.inf, 0.80254)])
def test_an_infinite_gate_selects_a_head(device, logit, wanted):
    found = dk.dual_x0(one_pixel(device, logit), full(0.8, device), 0, SCHEDULE)
    assert found.item() == pytest.approx(wanted, rel=1e-6)


def test_without_signal_the_image_head_serves_and_the_gate_rests(device):
    out, x, noise, _ = leaves(random_images(device=device))
    assert_near(dk.dual_x0(out, x, 2, NO_SIGNAL), out[:, :3])
    x_prev, loss = dk.dual_step_loss(out, x, noise, 2, 1, NO_SIGNAL)
    assert_near(loss.mu, 0.5 * loss.x)
    (x_prev.sum() + loss.total + dk.dual_step(out, x, 2, 0, NO_SIGNAL).sum()).backward()
    assert out.grad.isfinite().all() and not out.grad[:, 6].any()


def test_noise_is_not_read_where_it_has_no_weight(device):
    out, x, noise, z = random_images(device=device)
    t, t_prev = torch.tensor([[50, 50], [-1, 20]], device=device)
    z[0] = torch.nan
    assert dk.dual_step(out, x, t, t_prev, SCHEDULE, 1.0, z).isfinite().all()
    assert dk.dual_step(out, x, t, 20, SCHEDULE, 0.0, z).isfinite().all()
    assert dk.dual_step_loss(out, x, noise, t, t_prev, SCHEDULE, 1.0, z)[0].isfinite().all()


def test_what_is_masked_out_may_be_nan(device):
    out, x, noise, _ = random_images(device=device)
    mask = torch.arange(8, device=device).expand(2, 4, 8) < 4
    kept = out[..., :4].clone().requires_grad_()
    wanted = dk.dual_loss(kept, x[..., :4].clone(), noise[..., :4], 300, SCHEDULE)
    out[..., 4:], x[..., 4:] = torch.nan, torch.inf
    found = dk.dual_loss(out.requires_grad_(), x, noise, 300, SCHEDULE, mask=mask)
    assert_all_near(found, [term / 2 for term in wanted])
    (found.total + wanted.total / 2).backward()
    assert_near(out.grad, torch.nn.functional.pad(kept.grad, (0, 4)))


def test_a_timestep_out_of_range_raises_on_the_host_and_is_nan_on_a_device(device, monkeypatch):
    out, x, noise, _ = random_images((4, 3, 4, 8), device)
    t = torch.tensor([5, 1000, -1, 2**40], device=device)
    if device.type == "cpu":
        dk.dual_x0(out, x, t.clamp(0, 999), SCHEDULE)  # the next call finds this one prepared
        with pytest.raises(ValueError, match="t must be from 0 to 999"):
            dk.dual_x0(out, x, t, SCHEDULE)
        monkeypatch.setattr("dualkern.ops.execute.check_timesteps", lambda *_: None)
    losses = dk.dual_loss(out, x, noise, t, SCHEDULE, reduction="none")
    for result in (
        dk.dual_x0(out, x, t, SCHEDULE, 1.0),
        dk.q_sample(x, noise, t, SCHEDULE),
        *losses,
    ):
        assert result[0].isfinite().all() and result[1:].isnan().all()


def test_per_sample_losses_take_their_own_upstream_gradients(device):
    out, x, noise, _ = random_images(device=device)
    loss = dk.dual_loss(out.requires_grad_(), x, noise, 40, SCHEDULE, reduction="none")
    (found,) = torch.autograd.grad(loss.total, out, torch.tensor([0.0, 3.0], device=device))
    alone = dk.dual_loss(out[1:], x[1:], noise[1:], 40, SCHEDULE).total
    assert not found[0].any()
    assert_near(found, 3 * torch.autograd.grad(alone, out)[0])


@pytest.mark.parametrize("index", range(6))
def test_each_input_alone_gets_its_gradient(device, index):
    out, *images = random_images(device=device)
    tensors = [*out.split([3, 3, 1], 1), *images]

    def total(x0_head, eps_head, gate, x, noise, z):
        heads = dk.Heads(x0_head, eps_head, gate)
        x_prev, loss = dk.dual_step_loss(heads, x, noise, 90, 30, SCHEDULE, 1.0, z)
        return loss.total + (x_prev * dk.dual_step(heads, x, 90, 30, SCHEDULE, 1.0, z)).sum()

    everything = leaves(tensors)
    tensors[index] = tensors[index].detach().requires_grad_()
    (found,) = torch.autograd.grad(total(*tensors), tensors[index])
    assert_near(found, torch.autograd.grad(total(*everything), everything)[index])


def test_two_backward_passes_give_exactly_twice(device):
    out, x, noise, _ = random_images(device=device)
    before = out.clone()
    total = dk.dual_loss(out.requires_grad_(), x, noise, 40, SCHEDULE).total
    total.backward(retain_graph=True)
    once = out.grad.clone()
    total.backward()
    assert torch.equal(out.grad, 2 * once) and torch.equal(out, before)


def test_a_long_bfloat16_sum_is_accurate(device, at_full_speed):
    out = full(0.1, device, (2, 9, 2048, 1024), torch.bfloat16)
    zeros = full(0.0, device, (1, 1, 1, 1), torch.bfloat16).expand(2, 4, 2048, 1024)
    wanted = out[0, 0, 0, 0].item() ** 2
    assert dk.dual_loss(out, zeros, zeros, 5, SCHEDULE).x.item() == pytest.approx(wanted, rel=1e-5)


def test_the_loss_scale_applies_before_a_float16_gradient_is_stored(device, at_full_speed):
    out = full(2**-7, device, (1, 3, 1024, 1024), torch.float16).requires_grad_()
    zeros = full(0.0, device, (1, 1, 1024, 1024))
    (65536 * dk.dual_loss(out, zeros, zeros, 5, SCHEDULE).total).backward()
    assert (out.grad[:, :2] == 2**-10).all()


def test_results_repeat_bit_for_bit(device, target, at_full_speed):
    tensors = random_images((5, 3, 70, 70), device)
    threads, first = torch.get_num_threads(), every_kernel(*tensors)
    try:
        for run in range(20):
            if target.startswith("cpu"):
                torch.set_num_threads(1 + run % 3)
            assert all(map(torch.equal, every_kernel(*tensors), first))
    finally:
        torch.set_num_threads(threads)
