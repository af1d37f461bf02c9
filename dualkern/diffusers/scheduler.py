"""The interfaces of DDIMScheduler and DDPMScheduler, on the fused step."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from diffusers.configuration_utils import FrozenDict, register_to_config
from diffusers.schedulers.scheduling_ddim import DDIMScheduler, DDIMSchedulerOutput
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor

from ..models.scheduler_config import check_discrete, check_settings, class_defaults
from ..ops import q_sample
from ..ops.checks import check_eta
from ..sampling.noise import Generators
from ..schedule import Schedule, check_count
from .general_step import as_images, by_sample, general_step
from .quick_step import QuickStep
from .tables import Derived, schedule_of, successors, uncut

type Result = DDIMSchedulerOutput | tuple[Tensor, Tensor]
_OTHER_SOLVERS_DEFAULTS = ("timestep_spacing", "linspace"), ("set_alpha_to_one", False)


class _StepMethod:
    """Pipelines pass η = 0 to any `step` whose signature names it, so a set η must go unnamed."""

    def __get__(self, scheduler: Any, owner: Any) -> Callable[..., Result]:
        if scheduler is None:
            return owner._step
        return scheduler._step_with_own_eta if scheduler.config.eta else scheduler._step


# A saved pipeline finds its scheduler's loader by the name SchedulerMixin in this module.
class DualScheduler(DDIMScheduler, SchedulerMixin):
    """Takes the dual step for an output of 2C+1 channels, and the usual one for an output of C.

    It stands in for DDIMScheduler, and with `eta=1` for DDPMScheduler.
    """

    timesteps: Tensor
    step = _StepMethod()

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
        check_eta(eta)
        check_settings(self.config)
        check_count(num_train_timesteps, "num_train_timesteps")
        try:
            # It has more kinds of β than DDIMScheduler. Undecorated, it leaves the config alone.
            DDPMScheduler.__init__.__wrapped__(
                *(self, num_train_timesteps, beta_start, beta_end, beta_schedule, trained_betas),
                variance_type=variance_type,
                rescale_betas_zero_snr=rescale_betas_zero_snr,
            )
        except NotImplementedError as error:
            raise ValueError(f"beta_schedule {beta_schedule!r} is not supported") from error
        self.final_alpha_cumprod = self.one if set_alpha_to_one else self.alphas_cumprod[0]
        self._whole = self.timesteps  # as set_timesteps left them, before any slicing
        self._schedule, self._faint_schedule = Derived(), Derived()
        self._end, self._successors = Derived(), Derived()
        self._quick = QuickStep()

    @classmethod
    def from_config(
        cls, config: Any = None, return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Refuses the config of a kind of model that it cannot step, and other solvers' options."""
        if not isinstance(config, dict):
            source = kwargs.pop("pretrained_model_name_or_path", config)
            if source is None:
                raise ValueError("from_config needs a scheduler's config")
            return cls.from_pretrained(source, return_unused_kwargs=return_unused_kwargs, **kwargs)
        settings = _inherited(config)
        settings |= {name: value for name, value in kwargs.items() if name in settings}
        # A live scheduler's config lists all its options; one that was typed in need not.
        is_live = isinstance(config, FrozenDict) or "_use_default_values" in config
        check_discrete(settings | kwargs, whole=is_live)
        if not return_unused_kwargs:
            others = set().union(*map(cls._get_init_keys, cls._get_compatibles()))
            for name in sorted((others - cls._get_init_keys(cls)) & kwargs.keys()):
                if kwargs[name]:
                    raise ValueError(f"{name} is another solver's option; DualScheduler has none")
        return super().from_config(settings, return_unused_kwargs, **kwargs)

    @property
    def schedule(self) -> Schedule:
        return self._schedule.get(schedule_of, self.alphas_cumprod)

    def schedule_for(self, prediction: str) -> Schedule:
        """Where there is no signal, ε gives an infinite x0, which is of use once it is clipped."""
        schedule, config = self.schedule, self.config
        undefined = schedule.ends_without_signal and prediction == "epsilon"
        if undefined and (config.clip_sample or config.thresholding):
            return self._faint_schedule.get(schedule_of, self.alphas_cumprod, False)
        return schedule

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        timesteps: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Give a number of steps, or a falling list of timesteps."""
        if (num_inference_steps is None) == (timesteps is None):
            raise ValueError("give either num_inference_steps or timesteps")
        total = self.config.num_train_timesteps
        if total > (levels := len(self.schedule)):
            raise ValueError(f"num_train_timesteps is {total}, but there are only {levels} betas")
        self._last_landing()  # read now, since a compiled step could not
        if timesteps is None:
            steps = _as_whole(num_inference_steps)
            check_count(steps, "num_inference_steps", most=total)
            super().set_timesteps(steps)
            # Rounding can add a timestep to diffusers' trailing list, and an offset can overshoot.
            chosen = self.timesteps[:steps]
            chosen = chosen - (chosen[0] + 1 - total).clamp(min=0)
        else:
            chosen = torch.as_tensor(timesteps, device="cpu").to(torch.int64, copy=True)
            falling = chosen.ndim == 1 and len(chosen) and (chosen.diff() < 0).all()
            if not (falling and 0 <= chosen[-1] <= chosen[0] < total):
                raise ValueError(
                    f"timesteps must be a strictly falling list, from at most {total - 1} to at "
                    f"least 0; got {chosen.tolist()}"
                )
        self.timesteps = self._whole = chosen.to(device)
        self.num_inference_steps, self.custom_timesteps = len(chosen), timesteps is not None
        self._successors = Derived()

    def _step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        eta: float | None = None,
        use_clipped_model_output: bool | None = None,
        generator: Generators = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> Result:
        """DDIMScheduler's arguments."""
        config, results = self.config, None
        if eta is None and config.eta != 1:
            eta = config.eta
        rederive = eta is None if use_clipped_model_output is None else use_clipped_model_output
        if eta == 0 and not config.thresholding:
            results = self._quick(self, model_output, timestep, sample, not rederive)
        if results is None:
            results = general_step(
                self, model_output, timestep, sample, eta, rederive, generator, variance_noise
            )
        return _as_output(*results) if return_dict else results

    def _step_with_own_eta(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        generator: Generators = None,
        return_dict: bool = True,
        **options: Any,
    ) -> Result:
        """DDPMScheduler's arguments. DDIMScheduler's others are taken by keyword."""
        if isinstance(generator, Number):
            raise TypeError("a scheduler that has its own eta takes another only by keyword")
        return self._step(
            model_output, timestep, sample, generator=generator, return_dict=return_dict, **options
        )

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        dtype, t = torch.result_type(original_samples, noise), timesteps.flatten()
        x0, noise, _ = torch.broadcast_tensors(
            original_samples, noise, by_sample(t, original_samples)
        )
        images, noise = as_images(x0.to(dtype)), as_images(noise.to(dtype))
        noisy = q_sample(images, noise, t.to(x0.device).expand(len(x0)), self.schedule)
        return noisy.reshape(x0.shape)

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return self.add_noise(noise, -sample, timesteps)

    def next_timesteps(self, device: torch.device, as_ddpm: bool = False) -> Tensor:
        """For any timestep, the one that a step from it lands on; −1 is the clean image."""
        end = -1 if as_ddpm else self._last_landing()
        # A list that is cut short ends where it was cut, but DDPMScheduler's ends clean.
        resumes = not as_ddpm or self.num_inference_steps is None
        resumes = resumes and self.timesteps is not self._whole
        settings = resumes, len(self.schedule), end, device
        return self._successors.get(self._find_successors, self.timesteps, *settings)

    def _find_successors(self, timesteps: Tensor, resumes: bool, *settings: Any) -> Tensor:
        return successors(uncut(timesteps, self._whole) if resumes else timesteps, *settings)

    def _last_landing(self) -> int:
        return self._end.get(self._find_landing, torch.as_tensor(self.final_alpha_cumprod))

    def _find_landing(self, final: Tensor) -> int:
        if final == 1:
            return -1
        if float(final) not in (float(self.alphas_cumprod[0]), float(self.alphas[0])):
            raise ValueError(f"final_alpha_cumprod must be 1 or alphas_cumprod[0]; got {final:g}")
        return 0

    def previous_timestep(self, timestep: int | Tensor) -> Tensor:
        t = torch.as_tensor(timestep).long()
        return self.next_timesteps(t.device, self.config.eta == 1).take(t)

    def _get_variance(self, *arguments: Any, **keywords: Any) -> Tensor:
        """Pipelines call this, and the two classes give it different arguments."""
        kind = DDPMScheduler if self.config.eta == 1 else DDIMScheduler
        return kind._get_variance(self, *arguments, **keywords)


def _inherited(config: dict[str, Any]) -> dict[str, Any]:
    """diffusers swaps the old class's defaults for the new one's, even those of the model's βs."""
    defaults = class_defaults(config).items()
    settings = {name: value for name, value in defaults if name.startswith("beta_")} | dict(config)
    if left := settings.get("_use_default_values"):
        settings["_use_default_values"] = [
            name
            for name, value in _OTHER_SOLVERS_DEFAULTS
            if name in left and settings.get(name) == value
        ]
    return settings


def _as_whole(value: Any) -> Any:
    """diffusers takes a count as a tensor or as 50.0 too."""
    value = value.item() if isinstance(value, Tensor | np.ndarray) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_output(x_prev: Tensor, x0: Tensor) -> DDIMSchedulerOutput:
    """Skips the constructor, which takes as long as the kernel."""
    output = DDIMSchedulerOutput.__new__(DDIMSchedulerOutput)
    OrderedDict.__setitem__(output, "prev_sample", x_prev)
    OrderedDict.__setitem__(output, "pred_original_sample", x0)
    vars(output).update(prev_sample=x_prev, pred_original_sample=x0)
    return output
