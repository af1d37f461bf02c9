"""The float64 coefficients of a step, from a table of noise levels.

Row t + 1 of the table describes timestep t; row 0 is the clean image. Kernels read the same table
(csrc/formulas/row.h, backends/triton/row.py), so they need no division and, at η = 0, no root.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SIGNAL, SPREAD, OVER_SIGNAL, OVER_SPREAD = range(4)

# Where each kind of estimate keeps its pair of weights, for x_t and for the network's output.
COLUMNS = {"noising": 0, "dual": 4, "epsilon": 6, "sample": 8, "v_prediction": 10, "mean": 12}
PREDICTIONS = tuple(COLUMNS)[1:]

# In a solver's table a Row is followed by REACH × ESTIMATES shares: the weights of the clipped m,
# x̂ and linear estimate in this step's result, and in each of the next three.
REACH, ESTIMATES = 4, 3


class Row(NamedTuple):
    """x_prev = image·x_t + raw·m + clipped·clamp(m) + noise·z."""

    signal: Tensor  # √ᾱ
    spread: Tensor  # √(1−ᾱ)
    from_image: Tensor  # the linear head estimates x0 as from_image·x_t + from_head·output
    from_head: Tensor
    image: Tensor
    raw: Tensor
    clipped: Tensor
    noise: Tensor


def level_table(alphas_cumprod: Tensor) -> Tensor:
    alpha_bar = torch.cat([alphas_cumprod.new_ones(1), alphas_cumprod])
    signal, spread = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
    over_signal, over_spread = (torch.where(x > 0, 1 / x, 0) for x in (signal, spread))
    noise_ratio = spread * over_signal
    zero = torch.zeros_like(signal)
    columns = [signal, spread, over_signal, over_spread]
    columns += [over_signal, -noise_ratio] * 2 + [zero, zero + 1, signal, -spread]

    t = torch.arange(len(alpha_bar), device=alpha_bar.device) - 1
    posterior = step_row(torch.stack(columns, 1), t, t - 1, eta=1.0)
    columns += [-posterior.image / posterior.clipped, 1 / posterior.clipped]
    return torch.stack(columns, 1)


def step_row(
    levels: Tensor, t: Tensor, t_prev: Tensor, eta: float, column: int = 0, keep: bool = False
) -> Row:
    """The DDIM step from t to t_prev; all NaN where the timesteps are out of range."""
    last = levels.shape[0] - 2
    valid = (t >= 0) & (t <= last) & (t_prev >= -1) & (t_prev <= t)
    now, then = (
        torch.where(valid[:, None], levels[index.clamp(-1, last) + 1], torch.nan).unbind(1)
        for index in (t, t_prev)
    )
    stays = valid & (t == t_prev)
    shrink = torch.where(stays, 1, then[SPREAD] * now[OVER_SPREAD])
    snr_ratio = torch.where(stays, 1, (shrink * now[SIGNAL] * then[OVER_SIGNAL]) ** 2).clamp(max=1)
    sigma = eta * then[SPREAD] * _root(1 - snr_ratio)
    image = shrink * _root(1 - eta**2 + eta**2 * snr_ratio)
    direction, zero = -image * now[SIGNAL], torch.zeros_like(image)
    raw, clipped = (direction, then[SIGNAL]) if keep else (zero, then[SIGNAL] + direction)
    pair = now[column], now[column + 1]
    return Row(now[SIGNAL], now[SPREAD], *pair, image, raw, clipped, sigma)


def _root(x: Tensor) -> Tensor:
    """Its gradient at 0 is 0, not ∞: the zeros here are exact, whatever the schedule."""
    zero = x == 0
    return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
