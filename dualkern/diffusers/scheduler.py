"""DDIMScheduler's interface on the fused step."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from diffusers.configuration_utils import register_to_config
from diffusers.schedulers.scheduling_ddim import DDIMScheduler, DDIMSchedulerOutput
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..bound import noise_scale
from ..coefficients import SIGNAL
from ..ops import ddim_step, q_sample
from ..ops.checks import check_eta
from ..schedule import Schedule, check_count
from .quick_step import QuickStep

_IMAGE_RANKS = 3, 4, 5
_VARIANCES = "fixed_small", "fixed_small_log", "fixed_large", "learned_range"


# A saved pipeline finds its scheduler's loader by the name SchedulerMixin in this module.
class DualScheduler(DDIMScheduler, SchedulerMixin):
    """Takes the dual step for an output of 2C+1 channels, and DDIMScheduler's for one of C.

    `eta` serves callers that pass none. At 1 they get DDPMScheduler's step: its `variance_type`,
    and its way of clipping.
    """

    timesteps: Tensor

    @register_to_config
    def __init__(
        self,
        num_train_timesteps: int = 1000,
        beta_start: float = 0.0001,
        beta_end: float = 0.02,
        beta_schedule: str = "linear",
        trained_betas: np.ndarray | list[float] | None = None,
        clip_sample: bool = True,
        set_alpha_to_one: bool = True,
        steps_offset: int = 0,
        prediction_type: str = "epsilon",
        thresholding: bool = False,
        dynamic_thresholding_ratio: float = 0.995,
        clip_sample_range: float = 1.0,
        sample_max_value: float = 1.0,
        timestep_spacing: str = "leading",
        rescale_betas_zero_snr: bool = False,
        eta: float = 0.0,
        variance_type: str = "fixed_small",
    ) -> None:
        if check_eta(eta) == 1 and variance_type not in _VARIANCES:
            known = ", ".join(_VARIANCES)
            raise ValueError(f"variance_type must be one of {known}; got {variance_type!r}")
        # Undecorated, or it would register its own defaults over this config.
        DDIMScheduler.__init__.__wrapped__(
            *(self, num_train_timesteps, beta_start, beta_end, beta_schedule, trained_betas),
            set_alpha_to_one=set_alpha_to_one,
            rescale_betas_zero_snr=rescale_betas_zero_snr,
        )
        # Each is kept with what it was made from, since pipelines assign to those attributes.
        self._schedule: tuple[Any, Any] = None, None
        self._successors: tuple[Any, Any, Any] = None, None, None
        self._quick = QuickStep()

    @property
    def schedule(self) -> Schedule:
        if self._schedule[0] is not self.alphas_cumprod:
            self._schedule = self.alphas_cumprod, Schedule(self.alphas_cumprod)
        return self._schedule[1]

    def set_timesteps(
        self, num_inference_steps: int, device: str | torch.device | None = None
    ) -> None:
        total = len(self.schedule)
        check_count(num_inference_steps, "num_inference_steps", most=total)
        super().set_timesteps(num_inference_steps)
        # Rounding can add a timestep to diffusers' trailing list, and an offset can overshoot.
        chosen = self.timesteps[:num_inference_steps]
        self.timesteps = (chosen - (chosen[0] + 1 - total).clamp(min=0)).to(device)

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        eta: float | None = None,
        use_clipped_model_output: bool | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> DDIMSchedulerOutput | tuple[Tensor, Tensor]:
        config = self.config
        if not (config["eta"] if eta is None else eta) and not config["thresholding"]:
            results = self._quick(
                self, model_output, timestep, sample, not use_clipped_model_output
            )
            if results is not None:
                return _as_output(*results) if return_dict else results
        if sample.ndim not in _IMAGE_RANKS:
            noise = None if variance_noise is None else _as_images(variance_noise)
            options = eta, use_clipped_model_output, generator, noise, False
            results = self.step(_as_images(model_output), timestep, _as_images(sample), *options)
            x_prev, x0 = (x.view(sample.shape) for x in results)
            return _as_output(x_prev, x0) if return_dict else (x_prev, x0)
        schedule = self.schedule
        as_ddpm = eta is None and config.eta == 1
        eta = config.eta if eta is None else eta
        rederive = as_ddpm if use_clipped_model_output is None else use_clipped_model_output
        if self.num_inference_steps is None and not as_ddpm:
            raise ValueError("call set_timesteps before step")
        # As tensors, timesteps share one prepared call, and need not be read from a GPU.
        t = (
            timestep
            if isinstance(timestep, Tensor)
            else torch.scalar_tensor(timestep, dtype=torch.int64)
        )
        t_prev = self.next_timesteps(t.device).take(t)

        out, variance, channels = model_output, None, sample.shape[1]
        if config.variance_type == "learned_range" and out.shape[1] in (
            2 * channels,
            3 * channels + 1,
        ):
            out, variance = out[:, :-channels], out[:, -channels:]
        prediction = "dual" if out.shape[1] == 2 * channels + 1 else config.prediction_type
        if out.dtype is not sample.dtype:
            sample = sample.to(torch.promote_types(sample.dtype, out.dtype))

        noise = None
        if eta > 0:
            if generator is not None and variance_noise is not None:
                raise ValueError("pass generator or variance_noise, not both")
            noise = variance_noise
            if noise is None:
                noise = randn_tensor(sample.shape, generator, sample.device, out.dtype)
            noise = self._widened(noise, t, t_prev, variance) if as_ddpm else noise
            noise = noise.to(sample.dtype).expand_as(sample)

        clip = config.clip_sample_range if config.clip_sample and not config.thresholding else None
        x0 = ddim_step(out, sample, t, -1, schedule, prediction, clip=clip)
        if config.thresholding:
            raw, x0 = x0, self._threshold_sample(x0)
            x_prev = ddim_step(
                x0 if rederive else raw, sample, t, t_prev, schedule, "sample", eta, noise
            )
            if not rederive:
                signal = schedule.levels_on(t.device)[:, SIGNAL].take(t_prev + 1)
                x_prev = x_prev + _by_sample(signal.to(x_prev), x_prev) * (x0 - raw)
        else:
            x_prev = ddim_step(
                *(out, sample, t, t_prev, schedule, prediction, eta, noise, clip),
                clip_mode="rederive" if rederive else "keep",
            )
        return _as_output(x_prev, x0) if return_dict else (x_prev, x0)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        dtype, t = torch.result_type(original_samples, noise), timesteps.flatten()
        x0, noise, _ = torch.broadcast_tensors(
            original_samples, noise, _by_sample(t, original_samples)
        )
        images, noise = _as_images(x0.to(dtype)), _as_images(noise.to(dtype))
        return q_sample(images, noise, t.to(x0.device).expand(len(x0)), self.schedule).view(
            x0.shape
        )

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return self.add_noise(noise, -sample, timesteps)

    def next_timesteps(self, device: torch.device) -> Tensor:
        """For any timestep, the highest in the list that lies below it."""
        if self._successors[0] is not self.timesteps or self._successors[1] != device:
            rising = self.timesteps.long().sort().values.to(device)
            below = torch.searchsorted(rising, torch.arange(len(self.schedule), device=device))
            end = rising.new_full((1,), -1 if self.config.set_alpha_to_one else 0)
            self._successors = self.timesteps, device, torch.cat([end, rising])[below]
        return self._successors[2]

    def _widened(self, noise: Tensor, t: Tensor, t_prev: Tensor, variance: Tensor | None) -> Tensor:
        """The step scales noise by the small variance; this makes up the difference."""
        if variance is None and self.config.variance_type != "fixed_large":
            return noise
        variance = torch.ones_like(noise) if variance is None else variance
        return noise * noise_scale(variance, t, t_prev, self.schedule.levels_on(noise.device))


def _as_output(x_prev: Tensor, x0: Tensor) -> DDIMSchedulerOutput:
    """Skips the constructor, which takes as long as the kernel."""
    output = DDIMSchedulerOutput.__new__(DDIMSchedulerOutput)
    OrderedDict.__setitem__(output, "prev_sample", x_prev)
    OrderedDict.__setitem__(output, "pred_original_sample", x0)
    vars(output).update(prev_sample=x_prev, pred_original_sample=x0)
    return output


def _as_images(x: Tensor) -> Tensor:
    return x if x.ndim in _IMAGE_RANKS else x.reshape(len(x), x.shape[1] if x.ndim > 1 else 1, -1)


def _by_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
