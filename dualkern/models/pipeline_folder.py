"""Folders that diffusers wrote: a U-Net and a scheduler's config, side by side or in subfolders."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ..schedule import Schedule
from ..storage import blamed_on, read_json
from .denoiser import Denoiser, output_channels
from .unet import read_unet, sample_shape

# In these classes a missing clip_sample means True; the other schedulers never clip.
_CLIPPING = [
    f"{kind}Scheduler" for kind in ("DDPM", "DDIM", "DDPMParallel", "DDIMParallel", "Dual")
]


def read_pipeline(
    folder: Path, schedule: Schedule | None = None, prediction: str | None = None
) -> Denoiser:
    """`schedule` and `prediction` replace the scheduler's. A bare U-Net needs the first."""
    if (unet_file := _find(folder, "unet", "config.json")) is None:
        raise FileNotFoundError(f"{folder} is not a model folder: it has no unet/config.json")
    scheduler_file = _find(folder, "scheduler", "scheduler_config.json")
    if scheduler_file is None and schedule is None:
        raise FileNotFoundError(
            f"{folder} has no scheduler/scheduler_config.json; give the one that its network was "
            "trained with, as in dualkern.load(folder, schedule=dualkern.Schedule.linear())"
        )
    config = {} if scheduler_file is None else read_json(scheduler_file)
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
    if schedule is None:
        with blamed_on(scheduler_file or folder):
            schedule = schedule_from_config(config)
    unet = read_unet(unet_file.parent)

    channels, outputs = unet.config.in_channels, unet.config.out_channels
    kinds = [prediction] if prediction else [config.get("prediction_type", "epsilon"), "dual"]
    layouts = {output_channels(channels, *pair): pair for pair in product(kinds, (False, True))}
    if outputs not in layouts:
        raise ValueError(
            f"the U-Net in {folder} has {outputs} outputs; a model that predicts "
            f"{' or '.join(kinds)} has one of {', '.join(map(str, layouts))}"
        )
    prediction, learned_variance = layouts[outputs]
    if learned_variance and config.get("variance_type") == "learned":
        raise ValueError(f"{folder} has variance_type 'learned'; only 'learned_range' is supported")
    clips = config.get("clip_sample", config.get("_class_name") in _CLIPPING)
    clip = config.get("clip_sample_range", 1.0) if clips else None
    classes = [str(index) for index in range(unet.config.num_class_embeds or 0)]
    return Denoiser(
        *(unet, schedule, prediction, sample_shape(unet)),
        clip=clip,
        classes=classes,
        learned_variance=learned_variance,
    )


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


def _find(folder: Path, subfolder: str, name: str) -> Path | None:
    return next((p for p in (folder / subfolder / name, folder / name) if p.is_file()), None)
