"""The peer: each op as a careful user would write it in torch, to run eagerly or compiled.

It is given every advantage that keeps the result: coefficients looked up from ready tables, no
checks, and the loss in its short form. Arithmetic is float32, as in the kernels.
"""

import torch
from torch import Tensor

from ..coefficients import COLUMNS, Row, step_row
from ..schedule import Schedule


def tables(schedule: Schedule, stride: int, eta: float, device: torch.device) -> Row:
    """For every t, the coefficients of the step to t − stride."""
    t = torch.arange(len(schedule))
    row = step_row(schedule.levels, t, (t - stride).clamp(min=-1), eta, COLUMNS["dual"])
    return Row(*(column.float().view(-1, 1, 1, 1).to(device) for column in row))


def _heads(out: Tensor) -> list[Tensor]:
    channels = out.shape[1] // 2
    return list(out.float().split([channels, channels, 1], 1))


def _blend(out: Tensor, x_t: Tensor, t: Tensor, k: Row) -> Tensor:
    x0_head, eps_head, gate = _heads(out)
    from_eps = k.from_image[t] * x_t + k.from_head[t] * eps_head
    return torch.lerp(from_eps, x0_head, gate.sigmoid())


def q_sample(x0: Tensor, noise: Tensor, t: Tensor, k: Row) -> Tensor:
    return (k.signal[t] * x0 + k.spread[t] * noise).to(x0.dtype)


def dual_x0(out: Tensor, x_t: Tensor, t: Tensor, k: Row) -> Tensor:
    return _blend(out, x_t, t, k).to(x_t.dtype)


def dual_step(out: Tensor, x_t: Tensor, t: Tensor, k: Row) -> Tensor:
    return (k.image[t] * x_t + k.clipped[t] * _blend(out, x_t, t, k).clamp(-1, 1)).to(x_t.dtype)


def ddim_step(eps: Tensor, x_t: Tensor, t: Tensor, k: Row) -> Tensor:
    x0 = (k.from_image[t] * x_t + k.from_head[t] * eps).clamp(-1, 1)
    return (k.image[t] * x_t + k.clipped[t] * x0).to(x_t.dtype)


def dual_loss(out: Tensor, x0: Tensor, noise: Tensor, t: Tensor, k: Row) -> Tensor:
    x0_head, eps_head, gate = _heads(out)
    x_error, eps_error = x0_head - x0, eps_head - noise
    blend = torch.lerp(k.from_head[t] * eps_error.detach(), x_error.detach(), gate.sigmoid())
    return (x_error.square() + eps_error.square() + (k.clipped[t] * blend).square()).mean()


def dual_step_loss(
    out: Tensor, x0: Tensor, noise: Tensor, t: Tensor, k: Row
) -> tuple[Tensor, Tensor]:
    x_t = k.signal[t] * x0 + k.spread[t] * noise
    x_prev = k.image[t] * x_t + k.clipped[t] * _blend(out, x_t, t, k)
    return x_prev.to(x0.dtype), dual_loss(out, x0, noise, t, k)
