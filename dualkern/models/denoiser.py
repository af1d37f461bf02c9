from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..learned_schedule import DifferentiableSchedule
from ..ops import Heads
from ..ops.checks import check_clip, check_prediction, check_schedule
from ..schedule import Schedule, check_count
from .fingerprint import Fingerprint
from .placement import first_weight
from .tables import Table


def output_channels(channels: int, prediction: str, learned_variance: bool) -> int:
    return (2 * channels + 1 if prediction == "dual" else channels) + channels * learned_variance


class Denoiser(nn.Module):
    """A network, and what sampling needs to know about it.

    `net(x_t, t, **cond)` is a module or a function. It gets t as (B,) int64 on x_t's device, and
    returns a tensor, `Heads`, or an object with `.sample`. `shape` is that of one sample, and
    `clip` the bound that samplers put on estimates of x0 by default.

    With `classes`, their names, `net` takes indices as `class_labels`. With `null_class` it also
    takes the index after the last for "no label", which classifier-free guidance needs.

    With `learned_variance`, C more channels come last in the network's output: Nichol and
    Dhariwal's v, which is diffusers' "learned_range".
    """

    def __init__(
        self,
        net: Callable[..., Any],
        schedule: Schedule,
        prediction: str = "dual",
        shape: Sequence[int] | None = None,
        *,
        clip: float | None = None,
        channel_dim: int = 1,
        classes: Sequence[str] = (),
        null_class: bool = False,
        learned_variance: bool = False,
    ) -> None:
        super().__init__()
        if not callable(net):
            raise TypeError(f"net must be a module or a function; got {type(net).__name__}")
        check_schedule(schedule)
        if isinstance(schedule, DifferentiableSchedule):
            raise TypeError("a model's schedule is constant; pass the learned schedule's .fixed()")
        check_prediction(prediction)
        check_clip(clip, "rederive")
        for side in () if shape is None else shape:
            check_count(side, "each of shape")
        self.net, self.schedule, self.prediction = net, schedule, prediction
        self.shape = None if shape is None else tuple(shape)
        self.clip, self.channel_dim = clip, channel_dim
        self.classes, self.null_class = tuple(classes), null_class
        self.learned_variance = learned_variance
        self.tables: dict[int, Table] = {}  # fitted solvers, by their number of steps
        self.fingerprints: dict[str, Fingerprint] = {}  # by the digests that it has had

    def around(self, net: Callable[..., Any], prediction: str) -> "Denoiser":
        """Another network, with this one's schedule and other settings, and no tables."""
        return Denoiser(
            *(net, self.schedule, prediction, self.shape),
            clip=self.clip,
            channel_dim=self.channel_dim,
            classes=self.classes,
            null_class=self.null_class,
            learned_variance=self.learned_variance,
        )

    def split(self, out: Tensor | Heads, x_t: Tensor) -> tuple[Tensor | Heads, Tensor | None]:
        """What the ops take, and the learned variance if there is one. Neither is a copy."""
        if not self.learned_variance:
            return out, None
        shape, channels = list(x_t.shape), x_t.shape[self.channel_dim]
        shape[self.channel_dim] = total = output_channels(channels, self.prediction, True)
        if not isinstance(out, Tensor) or list(out.shape) != shape:
            got = tuple(out.shape) if isinstance(out, Tensor) else "Heads"
            raise ValueError(
                f"with learned_variance, net must return a tensor of shape {tuple(shape)}; "
                f"got {got}"
            )
        heads, variance = out.split([total - channels, channels], self.channel_dim)
        return heads, variance

    def first_weight(self) -> Tensor | None:
        """Stands for the network's device and dtype; None if it has no weights to be seen."""
        return first_weight(self)

    def forward(self, x_t: Tensor, t: Tensor, /, **cond: Any) -> Tensor | Heads:
        weight = self.first_weight()
        if weight is not None and weight.dtype in (torch.bfloat16, torch.float16):
            x_t = x_t.to(weight.dtype)
            cond = tree_map_only(
                Tensor, lambda x: x.to(weight.dtype) if x.is_floating_point() else x, cond
            )
        out = self.net(x_t, t, **cond)
        if isinstance(out, Tensor | Heads):
            return out
        if not isinstance(getattr(out, "sample", None), Tensor):
            kind = type(out).__name__
            raise TypeError(
                f"net must return a tensor, Heads or an output with .sample; got {kind}"
            )
        return out.sample
