"""The dual-output loss, alone or with a step in the same pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..backends.call import Inputs, Options
from ..schedule import Schedule
from .checks import Heads, Image, Timestep, Weight, check_eta, timed, unpack
from .route import route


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
    arguments = (*unpack(out), x0, noise, None, mask, t, t)
    return Loss(*_loss(arguments, schedule, weights, reduction, (False, 1.0, channel_dim)))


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
    arguments = (*unpack(out), x0, noise, step_noise, mask, t, t_prev)
    *terms, x_prev = _loss(arguments, schedule, weights, reduction, (True, eta, channel_dim))
    return x_prev, Loss(*terms)


def _loss(
    arguments: tuple[Any, ...],
    schedule: Schedule,
    weights: Sequence[Weight],
    reduction: str,
    settings: tuple[bool, float, int],
) -> Sequence[Tensor]:
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction must be 'mean' or 'none'; got {reduction!r}")
    if not isinstance(weights, (tuple, list)) or len(weights) != 3:
        raise ValueError(f"weights must be a tuple of three, for x, eps and mu; got {weights!r}")
    for weight in weights:
        if type(weight) is not float and isinstance(weight, Tensor) and weight.requires_grad:
            break
    else:
        return route(_check, (*arguments, *weights), schedule, (reduction == "none", *settings))

    # Weights that need a gradient are applied here, to the per-sample terms.
    fixed = [weight.detach() if isinstance(weight, Tensor) else weight for weight in weights]
    _, x, eps, mu, *x_prev = _loss(arguments, schedule, fixed, "none", settings)
    total = (weights[0] * x + weights[1] * eps + weights[2] * mu).to(x.dtype)
    return [term.mean() if reduction == "mean" else term for term in (total, x, eps, mu)] + x_prev


def _check(
    given: Inputs, schedule: Schedule, per_sample: bool, steps: bool, eta: float, channel_dim: int
) -> tuple[Inputs, Options]:
    image = Image(given.image, "x0", channel_dim)
    image.heads((given.out, given.eps, given.gate), dual=True)
    image.beside(given.noise, "noise")
    if given.step_noise is not None:
        image.beside(given.step_noise, "step_noise")
    mask = None if given.mask is None else image.mask(given.mask)
    x, eps, mu = [image.weight(weight) for weight in given.weights]
    inputs, options = timed(given, image, schedule, "dual", check_eta(eta))
    inputs = inputs._replace(mask=mask, weight_x=x[0], weight_eps=eps[0], weight_mu=mu[0])
    return inputs, options._replace(
        t_prev_constant=options.t_prev_constant - (0 if steps else 1),  # dual_loss steps to t − 1
        steps=steps,
        per_sample=per_sample,
        constant_x=x[1],
        constant_eps=eps[1],
        constant_mu=mu[1],
    )
