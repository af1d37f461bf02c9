"""The terms of the variational bound, each as (B,) float64 bits per dimension.

Nothing here waits for the device, and gradients reach a schedule that is being learned.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from .backends.reference import working_dtype
from .coefficients import SIGNAL, SPREAD
from .ops import ddim_step
from .ops.checks import Image, Timestep
from .schedule import Schedule

HALF_BIN = 1 / 255
BITS_A_NAT = 1 / math.log(2)


class Posterior(NamedTuple):
    mean: Tensor
    variance: Tensor  # one value a sample, shaped to broadcast over the mean


def posterior(x0: Tensor, x_t: Tensor, t: Timestep, schedule: Schedule) -> Posterior:
    """q(x_{t−1} | x_t, x0). At t = 0 it is x0 itself."""
    image = Image(x_t, "x_t", 1)
    image.beside(x0, "x0")
    values, constant = image.timestep(t, "t")
    t = constant if values is None else values
    step = t, t - 1, schedule, "sample", 1.0
    mean = ddim_step(x0, x_t, *step, x_t.new_zeros(()).expand_as(x_t))
    # The same step from nothing, with a noise of 1, lands on the standard deviation.
    zero = x_t.new_zeros((len(x_t), *[1] * (x_t.ndim - 1)), dtype=working_dtype(x_t))
    return Posterior(mean, ddim_step(zero, zero, *step, torch.ones_like(zero)).square())


def noise_scale(variance: Tensor, t: Tensor, t_prev: Tensor, levels: Tensor) -> Tensor:
    """How many times the posterior's noise a learned variance asks for, on a step of any length.

    `variance` is the network's v, from −1 for β̃ to 1 for β. `levels` is a schedule's table.
    """
    now, then = (levels[:, SPREAD].take(at.to(levels.device) + 1) for at in (t, t_prev))
    return _interpolated(variance, (now / torch.where(then > 0, then, now)).log()).exp()


def prior_bits(x0: Tensor, schedule: Schedule) -> Tensor:
    """KL(q(x_{T−1} | x0) ‖ N(0, I))."""
    alpha_bar = schedule.levels_on(x0.device)[-1, SIGNAL].square()
    power = _mean(x0.square(), alpha_bar)
    return BITS_A_NAT / 2 * (alpha_bar * (power - 1) - (-alpha_bar).log1p())


def denoising_bits(
    x0: Tensor, estimate: Tensor, variance: Tensor | None, t: Tensor, schedule: Schedule
) -> Tensor:
    """KL(q(x_{t−1} | x_t, x0) ‖ p(x_{t−1} | x_t)) for t ≥ 1, from the model's estimate of x0."""
    levels = schedule.levels_on(x0.device)
    t = t.to(levels.device)
    (signal, spread), (signal_then, spread_then) = (levels[at, :2].T for at in (t + 1, t))
    snr_gap = (signal_then / spread_then).square() - (signal / spread).square()
    squares = (estimate - x0).square()
    if variance is None:
        return BITS_A_NAT / 2 * snr_gap * _mean(squares, levels)
    excess = _interpolated(variance, 2 * (spread / spread_then).log())  # log(σ² / β̃)
    shrink = (-excess).expm1()
    misfit = snr_gap * _mean(squares * (-excess).exp(), levels)
    return BITS_A_NAT / 2 * (_mean(excess + shrink, levels) + misfit)


def reconstruction_bits(
    x0: Tensor, estimate: Tensor, variance: Tensor | None, schedule: Schedule
) -> Tensor:
    """−log p(x0 | x at t = 0): a Gaussian's mass in x0's bin. The two outer bins have no end."""
    levels = schedule.levels_on(x0.device)
    # In float32, log_ndtr's gradient overflows in the tails where an untrained model lands.
    error = (x0 - estimate).to(levels.device).double()
    x0 = x0.to(levels.device)

    # β̃ is 0 at t = 0, so that of t = 1 stands in for it.
    large = small = levels[1, SPREAD].square()
    if len(schedule) > 1:
        beta = 1 - (levels[2, SIGNAL] / levels[1, SIGNAL]).square()
        small = beta * large / levels[2, SPREAD].square()
    precision = small.rsqrt()
    if variance is not None:
        precision = precision * _interpolated(variance, (small / large).log() / 2).exp().to(levels)

    # Each bin is mirrored into the lower tail, where no probability is close to 1.
    outer = x0.abs() > 1 - HALF_BIN
    centre = torch.where(outer, -x0.sign() * error, -error.abs())
    upper, lower = (log_ndtr((centre + side) * precision) for side in (HALF_BIN, -HALF_BIN))
    inside = -torch.where(outer, -torch.inf, lower - upper).expm1()
    return -BITS_A_NAT * _mean(upper + inside.log(), levels)


def timestep_bits(
    x0: Tensor, estimate: Tensor, variance: Tensor | None, t: Tensor, schedule: Schedule
) -> Tensor:
    """The reconstruction term where t is 0, and the denoising term elsewhere."""
    first = t == 0
    # The others' errors and variances may be far beyond what the decoder is made for.
    keep = first.view(-1, *[1] * (x0.ndim - 1))
    decoded = torch.where(keep, estimate, x0), None if variance is None else variance * keep
    last = reconstruction_bits(x0, *decoded, schedule)
    others = None if variance is None else variance * ~keep
    rest = denoising_bits(x0, estimate, others, t.clamp(min=1), schedule)
    return torch.where(first.to(last.device), last, rest)


def draw_timesteps(probabilities: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """The timesteps at these quantiles, and the weights that make their terms' mean the sum."""
    t = torch.searchsorted(probabilities.cumsum(0)[:-1], quantiles.double(), right=True)
    return t, 1 / probabilities[t]


def _interpolated(variance: Tensor, log_ratio: Tensor) -> Tensor:
    """Nichol and Dhariwal's range: nothing at v = −1, and all of `log_ratio` at v = 1."""
    variance = variance.to(working_dtype(variance))
    return (variance + 1) * _by_sample(log_ratio / 2, variance)


def _by_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.to(working_dtype(like)).to(like.device).view(-1, *[1] * (like.ndim - 1))


def _mean(values: Tensor, like: Tensor) -> Tensor:
    return values.flatten(1).mean(1).to(like.device).double()
