from itertools import pairwise

import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    UniPCMultistepScheduler,
)

import dualkern as dk
from dualkern.schedule import SPACINGS
from tests import paper
from tests.helpers import SCHEDULE, SmallNet, full, random_images

EAGER = {"compile": False, "graph": False}


def close(found, wanted, tolerance=2e-5):
    assert float((found.cpu() - wanted).norm() / wanted.norm()) < tolerance


def states_of(model, x_T, generator=None, **options):
    states = []
    sampler = dk.Sampler(model, after_step=lambda x, t: states.append(x), **EAGER, **options)
    sampler(x_T, generator=generator)
    return states


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize(
    ("scheduler", "step_options", "ours"),
    [
        (DDIMScheduler(), {}, {"solver": "ddim", "clip": 1.0, "clip_mode": "keep"}),
        (DDIMScheduler(), {"eta": 0.6, "use_clipped_model_output": True}, {"eta": 0.6, "clip": 1}),
        (DDPMScheduler(), {}, {"solver": "ddpm", "clip": 1.0}),
        (DDPMScheduler(variance_type="fixed_large"), {}, {"solver": "ddpm-large", "clip": 1.0}),
        (DPMSolverMultistepScheduler(), {}, {"solver": "dpmpp-2m"}),
        (UniPCMultistepScheduler(), {}, {"solver": "unipc"}),
        (UniPCMultistepScheduler(thresholding=True), {}, {"solver": "unipc", "clip": 1.0}),
    ],
    ids=["ddim", "ddim-eta", "ddpm", "ddpm-large", "dpmpp-2m", "unipc", "unipc-clipped"],
)
def test_solvers_agree_with_diffusers(device, scheduler, step_options, ours, prediction):
    scheduler = type(scheduler).from_config(dict(scheduler.config), prediction_type=prediction)
    scheduler.set_timesteps(8)
    net, x_T = SmallNet(3).requires_grad_(False), random_images()[1]
    x, generator = x_T, torch.Generator().manual_seed(3)
    if not isinstance(scheduler, UniPCMultistepScheduler):
        step_options = step_options | {"generator": generator}
    for t in scheduler.timesteps:
        out = net(x, t.expand(2))
        x = scheduler.step(out, t, x, **step_options).prev_sample

    model = dk.Denoiser(net.to(device), dk.Schedule(scheduler.alphas_cumprod), prediction)
    sampler = dk.Sampler(model, timesteps=scheduler.timesteps, **EAGER, **ours)
    close(sampler(x_T.to(device), generator=generator.manual_seed(3)), x)


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("guidance", [1.0, 2.5])
def test_dual_ddim_follows_the_paper(device, spacing, guidance):
    net, x_T, label = SmallNet().double(), random_images()[1], torch.tensor([0.3, -0.7])
    timesteps, x = SCHEDULE.timesteps(4, spacing), x_T.double()
    for t, t_prev in zip(timesteps, [*timesteps[1:], -1], strict=True):
        guided, plain = (
            paper.dual_x0(net(x, torch.tensor([t, t]), c).detach(), x, t, SCHEDULE)
            for c in (label, None)
        )
        estimate = plain + guidance * (guided - plain)
        x = paper.ddim_step(estimate, x, t, t_prev, SCHEDULE, "sample", clip=4.0)

    model = dk.Denoiser(SmallNet().to(device), SCHEDULE)
    sampler = dk.Sampler(model, 4, "ddim", spacing, clip=4.0, **EAGER)
    close(sampler(x_T.to(device), {"label": label}, {}, guidance), x)


def test_the_multistep_solver_is_second_order():
    def gaussian_pixels(x, t):
        a = paper.levels(SCHEDULE, t, x)
        return a.sqrt() * 0.25 * x / (0.25 * a + 1 - a)

    def error(solver, steps):
        model = dk.Denoiser(gaussian_pixels, SCHEDULE, "sample")
        x_T = full(1.0, "cpu", dtype=torch.float64)
        at_zero = states_of(model, x_T, steps=steps, solver=solver, spacing="logsnr")[-2]
        spread = (1 - 0.75 * SCHEDULE.alphas_cumprod).sqrt()
        return abs(float(at_zero - spread[0] / spread[-1]))

    assert 1.7 < error("ddim", 20) / error("ddim", 40) < 2.3
    assert error("dpmpp-2m", 20) / error("dpmpp-2m", 40) > 3.5


def test_a_step_goes_to_the_next_timestep_in_the_list():
    model = dk.Denoiser(lambda x, t: -torch.ones_like(x), SCHEDULE, "epsilon")
    x_t = dk.q_sample(full(0.5, "cpu"), full(-1.0, "cpu"), 555, SCHEDULE)
    assert states_of(model, x_t, timesteps=[555, 444])[0].item() == pytest.approx(-0.748948)


@pytest.mark.parametrize(("solver", "sigma"), [("ddpm", 0.540833), ("ddpm-large", 0.780625)])
def test_a_long_step_has_its_own_variance(solver, sigma):
    model = dk.Denoiser(lambda x, t: x * 0 + 0.5, dk.Schedule([0.64, 0.25]), "sample")
    generator = torch.Generator()
    z = torch.randn(1, generator=generator.manual_seed(1)).item()
    first, last = states_of(
        model, full(1.0, "cpu"), generator.manual_seed(1), steps=2, solver=solver
    )
    assert (first.item(), last.item()) == pytest.approx((0.625 + sigma * z, 0.5))


@pytest.mark.parametrize(("steps", "least"), [(10, 0.3), (100, 0.04)])
def test_the_large_variance_is_song_et_als_and_leaves_noise_after_a_long_step(steps, least):
    """With one image as the data, any noise in the last state beyond √(1 − ᾱ) is the solver's."""
    model = dk.Denoiser(lambda x, t: torch.zeros_like(x), SCHEDULE, "sample")
    timesteps, variance = SCHEDULE.timesteps(steps, "leading"), 1.0
    for a, p in pairwise(SCHEDULE.alphas_cumprod[timesteps].tolist()):
        variance = variance * a / p * ((1 - p) / (1 - a)) ** 2 + (1 - a / p)
    generator = torch.Generator().manual_seed(0)
    x_T = torch.randn(1, 1, 128, 128, generator=generator)
    small, large = (
        float(states_of(model, x_T, generator, timesteps=timesteps, solver=solver)[-2].std())
        for solver in ("ddpm", "ddpm-large")
    )
    assert small == pytest.approx(0.01, rel=0.02)
    assert large == pytest.approx(variance**0.5, rel=0.02) and large > least


@pytest.mark.parametrize("solver", ["ddim", "ddpm", "ddpm-large", "dpmpp-2m", "unipc"])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_schedule_that_ends_without_signal(solver, steps):
    schedule = dk.Schedule([0.9, 0.6, 0.3, 0.0])
    sampler = dk.Sampler(dk.Denoiser(SmallNet(), schedule), steps, solver, "trailing")
    assert sampler(random_images()[1]).isfinite().all()
    with pytest.raises(ValueError, match="no signal"):
        dk.Sampler(dk.Denoiser(SmallNet(3), schedule, "epsilon"), steps, solver, "trailing")
