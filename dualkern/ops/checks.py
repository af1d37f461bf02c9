"""Argument checks that read no tensor's values, so they trace and never synchronise."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.call import Inputs, Options
from ..coefficients import COLUMNS, PREDICTIONS
from ..schedule import Schedule

Timestep = int | Tensor
Weight = float | Tensor
HeadTensors = tuple[Tensor, Tensor | None, Tensor | None]

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Heads(NamedTuple):
    """A dual model's outputs as three tensors. The gate is a logit, with one channel."""

    x0: Tensor
    eps: Tensor
    gate: Tensor


def unpack(out: Tensor | Heads) -> HeadTensors:
    return out if type(out) is Heads else (out, None, None)  # type: ignore[return-value]


class Image:
    """The op's main image, which the other arguments are checked against."""

    __slots__ = ("channel_dim", "device", "dtypes", "name", "shape")

    def __init__(self, image: Tensor, name: str, channel_dim: int) -> None:
        if not isinstance(image, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(image).__name__}")
        self.name, self.shape, self.device = name, image.shape, image.device
        self.dtypes: tuple[torch.dtype, ...] = _KERNEL_DTYPES
        if image.dtype not in _KERNEL_DTYPES:
            if image.dtype is not torch.float64:
                raise TypeError(f"{name} must have a floating-point dtype; got {image.dtype}")
            self.dtypes = (torch.float64,)
        ndim = len(self.shape)
        if not 3 <= ndim <= 5:
            raise ValueError(
                f"{name} must have a batch, a channel and 1 to 3 spatial dimensions; "
                f"got shape {tuple(self.shape)}"
            )
        if not isinstance(channel_dim, int) or not 0 < abs(channel_dim) < ndim:
            raise ValueError(
                f"channel_dim must be a dimension of {name} other than the batch; "
                f"got {channel_dim!r} for shape {tuple(self.shape)}"
            )
        self.channel_dim = channel_dim % ndim

    def beside(self, x: object, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Check a tensor that has this image's shape, or the given one."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(x).__name__}")
        shape = self.shape if shape is None else shape
        if x.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)} to go with {self.name} of shape "
                f"{tuple(self.shape)}; got {tuple(x.shape)}"
            )
        if x.dtype not in self.dtypes:
            allowed = " or ".join([str(dtype) for dtype in self.dtypes])
            raise TypeError(f"{name} must have dtype {allowed}, as {self.name} does; got {x.dtype}")
        if x.device != self.device:
            raise self._misplaced(x, name)
        return x

    def heads(self, heads: HeadTensors, dual: bool) -> HeadTensors:
        out, eps, gate = heads
        shape = list(self.shape)
        if eps is None and gate is None:
            if dual:
                shape[self.channel_dim] = 2 * shape[self.channel_dim] + 1
            self.beside(out, "out (2C+1 channels)" if dual else "out", tuple(shape))
        elif dual:
            shape[self.channel_dim] = 1
            self.beside(out, "out.x0")
            self.beside(eps, "out.eps")
            self.beside(gate, "out.gate", tuple(shape))
        else:
            raise TypeError("out must be one tensor unless prediction is 'dual'; got Heads")
        return heads

    def timestep(self, t: object, name: str) -> tuple[Tensor | None, int]:
        """Split a timestep into a tensor and a constant."""
        if type(t) is int:
            return None, t
        if isinstance(t, Tensor):
            if t.dtype not in _INTEGER_DTYPES:
                raise TypeError(f"{name} must have an integer dtype; got {t.dtype}")
            self._one_a_sample(t, name)
            return t if t.dtype is torch.int64 else t.long(), 0
        if isinstance(t, bool) or not isinstance(t, Integral | torch.SymInt):
            raise TypeError(f"{name} must be an int or an integer tensor; got {t!r}")
        return None, int(t)

    def weight(self, weight: Any) -> tuple[Tensor | None, float]:
        """Split a loss weight into a tensor and a constant."""
        if not isinstance(weight, Tensor):
            return None, number(weight, "each of weights")
        self._one_a_sample(weight, "each of weights")
        return weight.to(self.device, self.dtypes[0]), 0.0

    def mask(self, mask: Tensor) -> Tensor:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor; got {type(mask).__name__}")
        if mask.requires_grad:
            raise ValueError("mask must not require a gradient; pass mask.detach()")
        if mask.device != self.device:
            raise self._misplaced(mask, "mask")
        given = tuple(mask.shape)
        if mask.ndim == len(self.shape) - 1:
            mask = mask.unsqueeze(self.channel_dim)
        sizes = zip(mask.shape, self.shape, strict=False)
        if mask.ndim != len(self.shape) or any(size != 1 and size != full for size, full in sizes):
            raise ValueError(
                f"mask must have {self.name}'s dimensions, with or without the channel one, each "
                f"of size 1 or as in {tuple(self.shape)}; got {given}"
            )
        if mask.dtype is not torch.bool and mask.dtype not in self.dtypes:
            mask = mask.to(self.dtypes[0])
        return mask if mask.shape == self.shape else mask.expand(self.shape)

    def _one_a_sample(self, x: Tensor, name: str) -> None:
        if x.ndim and x.shape != (self.shape[0],):
            raise ValueError(
                f"{name} must have shape () or ({self.shape[0]},); got {tuple(x.shape)}"
            )
        if not x.is_cpu and x.device != self.device:
            raise self._misplaced(x, name)

    def _misplaced(self, x: Tensor, name: str) -> ValueError:
        return ValueError(f"{name} must be on {self.name}'s device, {self.device}; got {x.device}")


def timed(
    given: Inputs,
    image: Image,
    schedule: Schedule,
    kind: str,
    eta: float = 0.0,
    clip: float = 0.0,
    keep: bool = False,
) -> tuple[Inputs, Options]:
    """Check the timesteps, and gather the options that every op has."""
    t, t_constant = image.timestep(given.t, "t")
    t_prev, t_prev_constant = image.timestep(given.t_prev, "t_prev")
    last, column, dual = schedule.last_timestep(kind), COLUMNS[kind], kind == "dual"
    options = Options(
        t_constant, t_prev_constant, last, column, dual, image.channel_dim, eta, clip, keep
    )
    return given._replace(t=t, t_prev=t_prev), options


def number(value: float, name: str) -> float:
    if type(value) is not float and not isinstance(value, int | Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    return float(value)


def check_schedule(schedule: Schedule) -> None:
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a dualkern.Schedule; got {type(schedule).__name__}")


def check_prediction(prediction: str) -> None:
    if prediction not in PREDICTIONS:
        raise ValueError(f"prediction must be one of {', '.join(PREDICTIONS)}; got {prediction!r}")


def check_eta(eta: float) -> float:
    eta = number(eta, "eta")
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must be from 0 to 1; got {eta}")
    return eta


def check_clip(clip: float | None, clip_mode: str) -> tuple[float, bool]:
    """The bound, 0 for none, and whether the direction term keeps the unclipped estimate."""
    if clip_mode not in ("rederive", "keep"):
        raise ValueError(f"clip_mode must be 'rederive' or 'keep'; got {clip_mode!r}")
    if clip is None:
        return 0.0, False
    bound = number(clip, "clip")
    if not 0 < bound <= math.inf:
        raise ValueError(f"clip must be above 0, or None; got {clip}")
    return bound, clip_mode == "keep"
