"""A scheduler's step with any noise, thresholding, shapes and dtypes, on the fused ops."""

from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..coefficients import SIGNAL, SPREAD
from ..models.scheduler_config import LEARNED_VARIANCES, setting
from ..ops import ddim_step
from ..ops.checks import check_eta
from ..sampling.noise import Generators
from ..schedule import Schedule

_IMAGE_RANKS = 3, 4, 5
_NO_ESTIMATE = 1e-30  # a bound that clips the estimate of x0 to nothing
_LEAST_VARIANCE = 1e-20  # DDPMScheduler's


def general_step(
    scheduler: Any,
    out: Tensor,
    timestep: int | Tensor,
    sample: Tensor,
    eta: float | None,
    rederive: bool,
    generator: Generators,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The next sample and the estimate of x0: DDIMScheduler's, or without `eta` DDPMScheduler's."""
    config, as_ddpm = scheduler.config, eta is None
    eta = 1.0 if eta is None else check_eta(eta)
    if scheduler.num_inference_steps is None and not as_ddpm:
        raise ValueError("call set_timesteps before step")
    if eta and generator is not None and noise is not None:
        raise ValueError("pass generator or variance_noise, not both")

    channels, variance = _channels(sample), None
    with_variance = 2 * channels, 3 * channels + 1
    if config.variance_type in LEARNED_VARIANCES and _channels(out) in with_variance:
        out, variance = out[:, :-channels], out[:, -channels:]
    dual = _channels(out) == 2 * channels + 1
    prediction = "dual" if dual else config.prediction_type
    schedule = scheduler.schedule_for(prediction)
    t = _timestep(timestep, len(schedule))
    t_prev = scheduler.next_timesteps(t.device, as_ddpm).take(t)

    # DDPMScheduler leaves the generator alone at timestep 0. A compiler cannot ask which it is.
    if eta and noise is None and (not as_ddpm or torch.compiler.is_compiling() or t.any()):
        noise = randn_tensor(sample.shape if dual else out.shape, generator, out.device, out.dtype)
    if out.shape != sample.shape and _channels(out) == channels:
        out, sample = torch.broadcast_tensors(out, sample)
    shape, dtype = sample.shape, torch.promote_types(sample.dtype, out.dtype)
    # Before it is thresholded, an estimate can overflow half precision.
    working = torch.promote_types(dtype, torch.float32) if config.thresholding else dtype
    out, x = as_images(out.to(working)), as_images(sample.to(working))
    noise = None if noise is None or not eta else as_images(noise.to(working).expand(shape))

    added = None
    if as_ddpm and noise is not None:
        deviation = _ddpm_deviation(config.variance_type, variance, t, t_prev, schedule, x)
        if deviation is not None:
            added, noise = deviation * noise, None
    if eta and noise is None:
        noise = x.new_zeros(()).expand_as(x)

    def step(out: Tensor, prediction: str, clip: float | None, clip_mode: str) -> Tensor:
        return ddim_step(
            out, x, t, t_prev, schedule, prediction, eta, noise, clip, clip_mode=clip_mode
        )

    clip = config.clip_sample_range if config.clip_sample and not config.thresholding else None
    x0 = ddim_step(out, x, t, -1, schedule, prediction, clip=clip)
    if not config.thresholding:
        x_prev = step(out, prediction, clip, "rederive" if rederive else "keep")
    elif rederive:
        x0 = scheduler._threshold_sample(x0)
        x_prev = step(x0, "sample", None, "rederive")
    else:
        x0, signal = scheduler._threshold_sample(x0), _level(schedule, SIGNAL, t_prev, x)
        x_prev = step(out, prediction, _NO_ESTIMATE, "keep") + signal.to(x) * x0
    if added is not None:
        x_prev = x_prev + added
    return _restored(x_prev, shape, dtype), _restored(x0, shape, dtype)


def _timestep(timestep: Any, count: int) -> Tensor:
    """As a tensor, every timestep shares one prepared call, and need not be read from a GPU."""
    if isinstance(timestep, int):
        t = torch.scalar_tensor(timestep, dtype=torch.int64, device="cpu")
    elif (t := torch.as_tensor(timestep)).is_floating_point():
        raise TypeError(f"timestep must be an int or an integer tensor; got {timestep!r}")
    t = t.long().reshape(()) if t.ndim and t.numel() == 1 else t.long()
    if t.is_cpu and not t.ndim and not torch.compiler.is_compiling() and not 0 <= int(t) < count:
        raise ValueError(f"timestep must be from 0 to {count - 1}; got {int(t)}")
    return t


def _ddpm_deviation(
    kind: str | None,
    learned: Tensor | None,
    t: Tensor,
    t_prev: Tensor,
    schedule: Schedule,
    x: Tensor,
) -> Tensor | None:
    """The standard deviation of DDPMScheduler's noise. None is the posterior's, the step's own."""
    if setting({"variance_type": kind}, "variance_type") in (
        None,
        "fixed_small",
        "fixed_small_log",
    ):
        return None
    if learned is None and kind in LEARNED_VARIANCES:
        raise ValueError(f"with variance_type {kind!r}, the output must end in C variance channels")
    working = torch.promote_types(x.dtype, torch.float32)
    signal, signal_then = (_level(schedule, SIGNAL, at, x) for at in (t, t_prev))
    variance = 1 - (signal / signal_then) ** 2
    if learned is not None and kind == "learned":
        variance = as_images(learned)
    elif learned is not None:
        spread, spread_then = (_level(schedule, SPREAD, at, x) for at in (t, t_prev))
        small = (variance * (spread_then / spread) ** 2).clamp(min=_LEAST_VARIANCE)
        least, most = (bound.log().to(x.device, working) for bound in (small, variance))
        variance = least.lerp(most, (as_images(learned).to(working) + 1) / 2).exp()
    return variance.to(x.device, working).where(by_sample(t.to(x.device), x) > 0, 0).sqrt()


def _level(schedule: Schedule, column: int, t: Tensor, like: Tensor) -> Tensor:
    levels = schedule.levels_on(t.device)
    return by_sample(levels[:, column].take(t.to(levels.device) + 1), like)


def _channels(x: Tensor) -> int:
    return x.shape[1] if x.ndim > 1 else 1


def _restored(x: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return x if x.shape == shape and x.dtype is dtype else x.reshape(shape).to(dtype)


def as_images(x: Tensor) -> Tensor:
    """The ops take a batch, channels and one to three more dimensions."""
    if x.ndim in _IMAGE_RANKS:
        return x
    return x.flatten(2) if x.ndim > 2 else x.reshape(*x.shape, *[1] * (3 - x.ndim))


def by_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
