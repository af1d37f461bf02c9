"""Folders that diffusers wrote: a U-Net and a scheduler's config, side by side or in subfolders."""

from pathlib import Path
from typing import Any

import numpy as np

from ..schedule import Schedule
from ..storage import read_json
from .denoiser import Denoiser
from .unet import read_unet, sample_shape

# In these classes a missing clip_sample means True; the other schedulers never clip.
_CLIPPING = ("DDPMScheduler", "DDIMScheduler", "DDPMParallelScheduler", "DDIMParallelScheduler")


def read_pipeline(folder: Path) -> Denoiser:
    unet_folder = _find(folder, "unet", "config.json").parent
    config = read_json(_find(folder, "scheduler", "scheduler_config.json"))
    if (folder / "model_index.json").exists():
        index = read_json(folder / "model_index.json")
        parts = {name for name, part in index.items() if isinstance(part, list) and any(part)}
        if extra := parts - {"unet", "scheduler"}:
            raise ValueError(
                f"{folder} also needs its {', '.join(sorted(extra))}; "
                "load it with diffusers and wrap its network in dualkern.Denoiser"
            )
    if config.get("thresholding"):
        raise ValueError(f"{folder} asks for dynamic thresholding, which is not supported")
    schedule, unet = schedule_from_config(config), read_unet(unet_folder)

    channels, outputs = unet.config.in_channels, unet.config.out_channels
    if outputs not in (channels, 2 * channels + 1):
        raise ValueError(
            f"the U-Net in {folder} has {outputs} outputs; expected {channels}, or "
            f"{2 * channels + 1} for a dual model (a learned variance is not supported)"
        )
    prediction = config.get("prediction_type", "epsilon") if outputs == channels else "dual"
    clips = config.get("clip_sample", config.get("_class_name") in _CLIPPING)
    clip = config.get("clip_sample_range", 1.0) if clips else None
    classes = [str(index) for index in range(unet.config.num_class_embeds or 0)]
    return Denoiser(unet, schedule, prediction, sample_shape(unet), clip=clip, classes=classes)


def schedule_from_config(config: dict[str, Any]) -> Schedule:
    """The schedule that a diffusers scheduler's config describes, in float64."""
    count = config.get("num_train_timesteps", 1000)
    start, end = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    match config.get("beta_schedule"):
        case _ if config.get("trained_betas") is not None:
            schedule = Schedule.from_betas(config["trained_betas"])
        case "linear":
            schedule = Schedule.linear(count, start, end)
        case "scaled_linear":
            schedule = Schedule.from_betas(np.linspace(start**0.5, end**0.5, count) ** 2)
        case "squaredcos_cap_v2":
            schedule = Schedule.cosine(count)
        case "sigmoid":
            rise = 1 / (1 + np.exp(-np.linspace(-6, 6, count)))
            schedule = Schedule.from_betas(start + (end - start) * rise)
        case other:
            raise ValueError(
                "the scheduler's beta_schedule must be linear, scaled_linear, squaredcos_cap_v2 "
                f"or sigmoid; got {other!r}"
            )
    if not config.get("rescale_betas_zero_snr"):
        return schedule
    signal = schedule.alphas_cumprod.sqrt()
    return Schedule(((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2)


def _find(folder: Path, subfolder: str, name: str) -> Path:
    for path in (folder / subfolder / name, folder / name):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder} is not a model folder: it has no {subfolder}/{name}")
