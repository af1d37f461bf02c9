"""Noise schedules and timestep spacings."""

import math
from collections.abc import Hashable
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .coefficients import SIGNAL, level_table

SPACINGS = ("trailing", "leading", "linspace", "quadratic", "logsnr", "tapered")
MAX_BETA = 0.999
# Limits for counts of these names, wherever they are given: more is a slip, and would only hang.
_LARGEST = {"num": 10**7, "data_num": 10**8, "batch_size": 1 << 20}
_LARGEST |= dict.fromkeys(("num_timesteps", "num_train_timesteps"), 10**6)


class Schedule:
    """The noise level of each timestep. It stays float64 whatever becomes of a model."""

    def __init__(self, alphas_cumprod: Tensor | ArrayLike) -> None:
        with torch.inference_mode(False):
            alpha_bar = _float64_vector(alphas_cumprod, "alphas_cumprod")
            if not (alpha_bar[0] > 0 and ((alpha_bar >= 0) & (alpha_bar < 1)).all()):
                raise ValueError("alphas_cumprod must lie in [0, 1) and start above 0")
            if not (alpha_bar.diff() < 0).all():
                raise ValueError("alphas_cumprod must fall strictly from one timestep to the next")
            self._alphas_cumprod = alpha_bar
            self.levels = level_table(alpha_bar)
        self.levels_array = self.levels.numpy()
        self.num_timesteps = len(alpha_bar)
        self.ends_without_signal = bool(alpha_bar[-1] == 0)
        self._copies = {self.levels.device: self.levels}
        self.prepared_calls: dict[Hashable, Any] = {}  # the ops' cache, which lives as long as this

    @classmethod
    def from_alphas_cumprod(cls, alphas_cumprod: Tensor | ArrayLike) -> Self:
        return cls(alphas_cumprod)

    @classmethod
    def from_betas(cls, betas: Tensor | ArrayLike) -> Self:
        values = _float64_vector(betas, "betas")
        if not ((values > 0).all() and (values[:-1] < 1).all() and values[-1] <= 1):
            raise ValueError("betas must lie between 0 and 1; only the last may be 1")
        return cls((1 - values).cumprod(0))

    @classmethod
    def linear(
        cls,
        num_timesteps: int = 1000,
        beta_start: float | None = None,
        beta_end: float | None = None,
    ) -> Self:
        """Evenly spaced β. The default ends, 1e-4 and 0.02, scale by 1000 / num_timesteps."""
        check_count(num_timesteps, "num_timesteps")
        start = 0.1 / num_timesteps if beta_start is None else beta_start
        end = 20 / num_timesteps if beta_end is None else beta_end
        betas = np.linspace(start, end, num_timesteps)
        return cls.from_betas(betas.clip(max=MAX_BETA) if beta_end is None else betas)

    @classmethod
    def cosine(cls, num_timesteps: int = 1000) -> Self:
        check_count(num_timesteps, "num_timesteps")
        level = np.cos((np.linspace(0, 1, num_timesteps + 1) + 0.008) / 1.008 * math.pi / 2) ** 2
        return cls.from_betas((1 - level[1:] / level[:-1]).clip(max=MAX_BETA))

    @property
    def alphas_cumprod(self) -> Tensor:
        return self._alphas_cumprod.clone()

    def __len__(self) -> int:
        return self.num_timesteps

    def __repr__(self) -> str:
        first, last = self._alphas_cumprod[[0, -1]].tolist()
        return f"Schedule({len(self)} timesteps, alphas_cumprod from {first:.6g} to {last:.6g})"

    def last_timestep(self, prediction: str) -> int:
        """The highest timestep at which a model of this kind has an estimate of x0."""
        undefined = self.ends_without_signal and prediction == "epsilon"
        return self.num_timesteps - (2 if undefined else 1)

    def timesteps(self, steps: int, spacing: str = "trailing") -> list[int]:
        """Exactly `steps` timesteps, strictly falling."""
        total = self.num_timesteps
        check_count(steps, "steps", most=total)
        i = np.arange(steps)
        # A single step starts from the noisy end.
        fraction = i / (steps - 1) if steps > 1 else np.ones(1)
        rising: np.ndarray
        match spacing:
            case "leading":
                rising = i * (total // steps)
            case "trailing":
                rising = np.round(total - i[::-1] * total / steps) - 1
            case "linspace":
                rising = fraction * (total - 1)
            case "quadratic":
                rising = 0.8 * total * fraction**2
            case "logsnr":
                noisiness = -self._alphas_cumprod.logit().numpy()
                finite = noisiness[np.isfinite(noisiness)]
                wanted = finite[0] + fraction * (finite[-1] - finite[0])
                rising = np.interp(wanted, finite, np.arange(len(finite)))
                rising[-1] = total - 1
            case "tapered":
                rising = self._tapered(steps)
            case _:
                raise ValueError(f"spacing must be one of {', '.join(SPACINGS)}; got {spacing!r}")
        # Timesteps that collide move up to free ones, or down where there is no room above.
        slack = np.maximum.accumulate(np.round(rising).astype(int) - i).clip(max=total - steps)
        return (slack + i)[::-1].tolist()

    def _tapered(self, steps: int) -> np.ndarray:
        """The noise levels that timesteps T·(i/(n + ½))² have on the standard linear schedule.

        No step is spent at t = 0, and a few steps skip the start, where little happens.
        """
        ours, standard = (
            -schedule.levels[1:, SIGNAL].clamp(min=1e-30).log().numpy()
            for schedule in (self, Schedule.linear())
        )
        places = np.linspace(0, 1, len(standard))
        start = min((steps / (steps + 0.5)) ** 2, float(np.interp(ours[-1], standard, places)))
        wanted = np.interp(start * (np.arange(1, steps + 1) / steps) ** 2, places, standard)
        usable = self.last_timestep("epsilon") + 1
        return np.interp(wanted, ours[:usable], np.arange(usable))

    def levels_on(self, device: torch.device) -> Tensor:
        """The table that kernels read, copied to a device the first time that it is needed."""
        if torch.compiler.is_compiling() or device not in self._copies:
            self._upload(device)
        return self._copies[device]

    def _upload(self, device: torch.device) -> None:
        if device not in self._copies:
            with torch.inference_mode(False):
                # MPS has no float64, so its coefficients are worked out on the host.
                self._copies[device] = self.levels.to("cpu" if device.type == "mps" else device)

    # What torch.compiler.assume_constant_result sets, without its second of imports: the copy
    # then happens while tracing, and stays out of the compiled graph.
    _upload._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[type[Self], tuple[list[float]]]:
        return type(self), (self._alphas_cumprod.tolist(),)


def check_count(value: int, name: str, least: int = 1, most: float = math.inf) -> None:
    most = min(most, _LARGEST.get(name, most))
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {limits}; got {value!r}")


def _float64_vector(values: Tensor | ArrayLike, name: str) -> Tensor:
    if isinstance(values, Tensor):
        if values.requires_grad:
            raise ValueError(f"{name} must not require a gradient; see dualkern.LearnedSchedule")
        values = values.tolist()
    vector = torch.from_numpy(np.array(values, dtype=np.float64))
    if vector.ndim != 1 or not len(vector):
        raise ValueError(f"{name} must have shape (T,) with T ≥ 1; got {tuple(vector.shape)}")
    return vector
