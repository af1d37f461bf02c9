"""The dual-output loss, alone or with a step in the same pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.call import Inputs, Options
from ..coefficients import COLUMNS
from ..schedule import Schedule
from .checks import Heads, Image, Timestep, Weight, check_eta
from .route import levels_for, route


class Loss(NamedTuple):
    """The weighted sum, and the three unweighted terms. `mu` trains the gate alone."""

    total: Tensor
    x: Tensor
    eps: Tensor
    mu: Tensor


def dual_loss(
    out: Tensor | Heads,
    x0: Tensor,
    noise: Tensor,
    t: Timestep,
    schedule: Schedule,
    weights: Sequence[Weight] = (1.0, 1.0, 1.0),
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    channel_dim: int = 1,
) -> Loss:
    """The loss of a network that was shown q_sample(x0, noise, t).

    `weights` scales (x, eps, mu) in the total. `mask` multiplies each squared error; the means
    stay over all elements.
    """
    image = Image(x0, "x0", channel_dim)
    return Loss(*_loss(image, out, x0, noise, t, None, schedule, weights, reduction, mask))


def dual_step_loss(
    out: Tensor | Heads,
    x0: Tensor,
    noise: Tensor,
    t: Timestep,
    t_prev: Timestep,
    schedule: Schedule,
    eta: float = 0.0,
    step_noise: Tensor | None = None,
    weights: Sequence[Weight] = (1.0, 1.0, 1.0),
    reduction: str = "mean",
    *,
    mask: Tensor | None = None,
    channel_dim: int = 1,
) -> tuple[Tensor, Loss]:
    """In one pass: the step from q_sample(x0, noise, t) to t_prev, and the loss of that step."""
    image = Image(x0, "x0", channel_dim)
    if step_noise is not None:
        image.beside(step_noise, "step_noise")
    step = (*image.timestep(t_prev, "t_prev"), check_eta(eta), step_noise)
    *terms, x_prev = _loss(image, out, x0, noise, t, step, schedule, weights, reduction, mask)
    return x_prev, Loss(*terms)


def _loss(
    image: Image,
    out: Tensor | Heads,
    x0: Tensor,
    noise: Tensor,
    t: Timestep,
    step: tuple[Tensor | None, int, float, Tensor | None] | None,
    schedule: Schedule,
    weights: Sequence[Weight],
    reduction: str,
    mask: Tensor | None,
) -> Sequence[Tensor]:
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction must be 'mean' or 'none'; got {reduction!r}")
    if not isinstance(weights, tuple | list) or len(weights) != 3:
        raise ValueError(f"weights must be a tuple of three, for x, eps and mu; got {weights!r}")
    levels = levels_for(x0, schedule)
    t_values, t_constant = image.timestep(t, "t")
    prev_values, prev_constant, eta, step_noise = step or (t_values, t_constant - 1, 1.0, None)
    values, constants = zip(*[image.weight(weight) for weight in weights], strict=True)
    learned = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in values)

    inputs = Inputs(
        *(*image.heads(out), x0, image.beside(noise, "noise"), step_noise),
        *(None if mask is None else image.mask(mask), levels, t_values, prev_values),
        *(() if learned else values),
    )
    options = Options(
        *(t_constant, prev_constant, schedule.last_timestep("dual"), COLUMNS["dual"], True),
        *(image.channel_dim, eta, 0.0, False, step is not None, learned or reduction == "none"),
        *constants,
    )
    outputs = route(inputs, options)
    if not learned:
        return outputs
    # Weights that need a gradient are applied here, to the per-sample terms.
    x, eps, mu = (
        term * (constant if value is None else value)
        for term, value, constant in zip(outputs[1:4], values, constants, strict=True)
    )
    terms = [x + eps + mu, *outputs[1:4]]
    return [*(term.mean() if reduction == "mean" else term for term in terms), *outputs[4:]]
