"""The bound against known answers."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

import dualkern as dk
from dualkern.bound import posterior, reconstruction_bits, timestep_bits
from dualkern.coefficients import PREDICTIONS
from dualkern.evaluation.likelihood import bits_per_dim
from tests.bound import gaussian
from tests.bound.gaussian import SHORT, STD, exact_model, pixels
from tests.helpers import SCHEDULE, SmallNet, full, random_images

LN2 = math.log(2)


def test_the_posterior(device):
    schedule, t = dk.Schedule([0.64, 0.25]), torch.tensor([1, 0], device=device)
    x0, x_t = (full(value, device, (2, 1, 1, 1)) for value in (0.5, 1.0))
    mean, variance = posterior(x0, x_t, t, schedule)
    assert mean.flatten().tolist() == pytest.approx([0.625, 0.5])
    assert variance.flatten().tolist() == pytest.approx([0.2925, 0])
    assert posterior(x0, x_t, 1, schedule).variance.flatten().tolist() == pytest.approx(
        [0.2925] * 2
    )
    with pytest.raises(ValueError, match="t must be from 0 to 1"):
        posterior(x0, x_t, 2, schedule)


@pytest.mark.parametrize("schedule", [SCHEDULE, dk.Schedule.cosine()], ids=["linear", "cosine"])
@pytest.mark.parametrize("learned", [False, True])
def test_a_denoising_term_is_the_divergence_of_two_gaussians(schedule, learned):
    t = torch.tensor([1, 2, 500, 998, 999])
    _, x0, estimate, v = random_images((5, 3, 4, 4))
    (right, small), (mean, _) = (
        posterior(x.double(), v.double(), t, schedule) for x in (x0, estimate)
    )
    a, p = (x[t].view(-1, 1, 1, 1) for x in gaussian.levels(schedule))
    f = (v.double() + 1) / 2 * learned
    model = Normal(mean, ((1 - a / p) ** f * small ** (1 - f)).sqrt())
    wanted = kl_divergence(Normal(right, small.sqrt()), model).mean((1, 2, 3)) / LN2
    found = timestep_bits(x0, estimate, v if learned else None, t, schedule)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("mean", [-3.0, -1.0, 0.123, 0.999])
@pytest.mark.parametrize("v", [-20.0, -1.0, 1.0, 30.0])
def test_the_decoders_bins_hold_all_the_mass(mean, v):
    x0 = (torch.arange(256).double() / 127.5 - 1).view(-1, 1, 1, 1)
    bits = reconstruction_bits(x0, 0 * x0 + mean, 0 * x0 + v, SCHEDULE)
    assert bits.isfinite().all() and (2**-bits).sum().item() == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize("miss", [0.5, 10.0, 1000.0])
@pytest.mark.parametrize(("x0", "side"), [(0.2, 1), (0.2, -1), (1.0, -1), (-1.0, 1)])
def test_the_decoders_tails_and_their_gradient(x0, side, miss):
    estimate = full(x0 + side * miss, "cpu").requires_grad_()
    bits = reconstruction_bits(full(x0, "cpu"), estimate, None, SCHEDULE)
    bits.backward()
    std = math.sqrt(5.4531877e-5)
    z = (miss - 1 / 255) / std
    assert bits.item() * LN2 == pytest.approx(z**2 / 2 + math.log(z * math.tau**0.5), rel=1e-5)
    assert estimate.grad.item() * LN2 == pytest.approx(side * (z + 1 / z) / std, rel=1e-5)


def test_an_estimate_beyond_an_outer_bin_costs_nothing():
    estimate = full(50.0, "cpu").requires_grad_()
    bits = reconstruction_bits(full(1.0, "cpu"), estimate, None, SCHEDULE)
    bits.backward()
    assert bits == 0 and estimate.grad == 0


def test_each_term_has_its_closed_form():
    x0, (a, p) = pixels(64), gaussian.levels(SHORT)
    bound = bits_per_dim(exact_model("epsilon"), x0)
    prior = kl_divergence(Normal(a[-1].sqrt() * x0, (1 - a[-1]).sqrt()), Normal(0.0, 1.0))
    torch.testing.assert_close(bound.prior, prior.mean((1, 2, 3)) / LN2, rtol=1e-6, atol=0)

    wanted = (p / (1 - p) - a / (1 - a)) * gaussian.uncertainty(a) / (2 * LN2)
    wanted[0] = gaussian.expected_reconstruction(SHORT)
    # Four standard errors of a mean of squares.
    torch.testing.assert_close(
        bound.by_timestep.mean(0), wanted, rtol=4 * (2 / 65536) ** 0.5, atol=0
    )
    torch.testing.assert_close(bound.total, bound.prior + bound.by_timestep.sum(1))
    torch.testing.assert_close(bound.total, bound.prior + bound.denoising + bound.reconstruction)
    assert bound.error is None


@pytest.mark.parametrize(
    "schedule",
    [SHORT, dk.Schedule([0.9999, 0.9998, 0.5, 2e-6, 2e-9]), dk.Schedule([0.99, 0.9, 0.5, 0.0])],
    ids=["short", "extreme ends", "zero terminal SNR"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("learned", [False, True])
def test_every_parameterisation_gives_the_same_bound(schedule, dtype, learned):
    variance = torch.linspace(-1, 0.5, len(schedule)) if learned else None
    x0, bounds = pixels(2, 8).to(dtype), []
    for prediction in PREDICTIONS:
        model = exact_model(prediction, schedule, variance)
        if prediction == "epsilon" and schedule.ends_without_signal:
            with pytest.raises(ValueError, match="ends without signal"):
                bits_per_dim(model, x0)
        else:
            bounds.append(bits_per_dim(model, x0).total)
    rtol = 1e-5 if dtype is torch.float32 else 1e-10
    for bound in bounds[1:]:
        torch.testing.assert_close(bound, bounds[0], rtol=rtol, atol=0)


def test_the_bound_lies_above_the_entropy_and_the_best_variance_closes_the_gap():
    x0 = pixels(64)
    entropy = gaussian.bin_bits(x0, STD).mean()
    fixed, best = (
        bits_per_dim(exact_model("dual", SHORT, variance), x0).total.mean()
        for variance in (None, gaussian.best_variance(SHORT))
    )
    assert fixed > entropy + 0.5 and abs(best - entropy) < 0.02


@pytest.mark.parametrize("steps", [8, 11])
def test_an_estimate_is_unbiased_and_knows_its_error(steps):
    model, copies = exact_model("sample"), pixels(1, 8).expand(2000, -1, -1, -1)
    whole = bits_per_dim(model, copies[:500], batch_size=500).total
    bound = bits_per_dim(model, copies, steps, seed=1, batch_size=2000)
    error = (bound.total.var() / 2000 + whole.var() / 500).sqrt()
    assert abs(bound.total.mean() - whole.mean()) < 3 * error < 0.02 * whole.mean()
    assert bound.error.square().mean().sqrt().item() == pytest.approx(
        bound.total.std().item(), rel=0.1
    )
    assert bound.by_timestep.isfinite().sum(1).max() < steps


def test_an_images_bound_depends_on_its_index_and_not_on_the_batch(device):
    model = dk.Denoiser(SmallNet(10), SCHEDULE, learned_variance=True).to(device)
    x0, cond = random_images((3, 3, 4, 4))[1].tanh(), {"label": torch.arange(3.0)}
    together = bits_per_dim(model, x0, 4, cond=cond).total
    torch.testing.assert_close(
        bits_per_dim(model, x0, 4, cond=cond, batch_size=2).total, together, rtol=1e-5, atol=0
    )
    alone = bits_per_dim(model, x0[2:], 4, cond={"label": cond["label"][2:]}, first_index=2)
    torch.testing.assert_close(alone.total, together[2:], rtol=1e-5, atol=0)
    assert model.training and not together.requires_grad


def test_sequences_with_their_channels_last():
    x0 = pixels(2, 4)[:, 0]
    first, last = (
        dk.Denoiser(
            lambda x, t, d=d: torch.zeros_like(x).repeat_interleave(2, d),
            SHORT,
            "sample",
            channel_dim=d,
            learned_variance=True,
        )
        for d in (1, -1)
    )
    torch.testing.assert_close(bits_per_dim(last, x0).total, bits_per_dim(first, x0).total)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (full(255.0, "cpu", (1, 3, 2, 2)), {}, r"scaled to \[-1, 1\]"),
        (full(math.nan, "cpu", (1, 3, 2, 2)), {}, r"scaled to \[-1, 1\]"),
        (torch.zeros(1, 3, 2, 2, dtype=torch.uint8), {}, "floating-point"),
        (torch.zeros(0, 3, 2, 2), {}, "not be empty"),
        (torch.zeros(1, 1, 2, 2), {}, "channels of the model"),
        (torch.zeros(1, 3, 2, 2), {"steps": 3}, "from 4 to 1000"),
        (torch.zeros(1, 3, 2, 2), {"steps": 1001}, "from 4 to 1000"),
        (torch.zeros(1, 3, 2, 2), {}, "give each image's class_labels"),
    ],
)
def test_bad_input_is_named(images, options, message):
    model = dk.Denoiser(SmallNet(), SCHEDULE, shape=(3, 2, 2), classes=["a", "b"])
    with pytest.raises((ValueError, TypeError), match=message):
        bits_per_dim(model, images, **options)
