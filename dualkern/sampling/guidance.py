"""Class labels, and guidance by a classifier."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..coefficients import OVER_SIGNAL, SPREAD
from ..models import Denoiser
from ..ops import ddim_step

LABELS = "class_labels"  # diffusers' name for the argument


def class_labels(model: Denoiser, num: int, label: str | int | None = None) -> Tensor:
    """`num` labels of the class with this name or index; without one, the classes take turns."""
    count = len(model.classes)
    if not count:
        raise ValueError("a label or guidance needs a class-conditional model")
    if label is None:
        return torch.arange(num) % count
    if label in model.classes:
        return torch.full((num,), model.classes.index(label))
    if str(label).isdecimal() and int(label) < count:
        return torch.full((num,), int(label))
    names = ", ".join(map(repr, model.classes[:10])) + (", ..." if count > 10 else "")
    raise ValueError(f"label must be a class ({names}) or an index below {count}; got {label!r}")


def with_labels(
    model: Denoiser, num: int, cond: Mapping[str, Any], uncond: Mapping[str, Any] | None
) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
    """Supplies the labels that a class-conditional model needs and the caller left out."""
    if not model.classes:
        return cond, uncond
    if uncond is not None and LABELS not in uncond:
        if not model.null_class:
            raise ValueError("guidance needs a model that was trained with label dropout")
        uncond = {LABELS: torch.full((num,), len(model.classes)), **uncond}
    return {LABELS: class_labels(model, num), **cond}, uncond


def guide(model: Denoiser, log_prob: Callable[..., Tensor], scale: float = 1.0) -> Denoiser:
    """Classifier guidance: the model, pushed up the gradient of `log_prob(x_t, t, **cond)`.

    `log_prob` gives a value for each sample, such as a classifier's log p(y | x_t).
    """
    return model.around(_Guided(model, log_prob, scale), "sample")


class _Guided(nn.Module):
    scale: Tensor

    def __init__(self, model: Denoiser, log_prob: Callable[..., Tensor], scale: float) -> None:
        super().__init__()
        self.model, self.log_prob = model, log_prob
        self.register_buffer("scale", torch.tensor(float(scale)))

    def forward(self, x_t: Tensor, t: Tensor, **cond: Any) -> Tensor:
        model = self.model
        with torch.enable_grad():
            x = x_t.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.log_prob(x, t, **cond).sum(), x)
        out, variance = model.split(model(x_t, t, **cond), x_t)
        estimate = ddim_step(
            *(out, x_t.float(), t, -1, model.schedule, model.prediction),
            channel_dim=model.channel_dim,
        )
        # A score moves the estimate of x0 by (1 − ᾱ)/√ᾱ times itself.
        levels = model.schedule.levels_on(x_t.device)[t + 1]
        reach = (levels[:, SPREAD] ** 2 * levels[:, OVER_SIGNAL]).to(estimate)
        guided = estimate + self.scale * reach.view(-1, *[1] * (x_t.ndim - 1)) * gradient
        return guided if variance is None else torch.cat([guided, variance], model.channel_dim)
