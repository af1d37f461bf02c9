"""Folders that diffusers wrote: a U-Net and a scheduler's config, side by side or in subfolders."""

from itertools import product
from pathlib import Path

from ..schedule import Schedule
from ..storage import blamed_on, read_json
from .denoiser import Denoiser, output_channels
from .scheduler_config import check_discrete, class_defaults, schedule_from_config, setting
from .unet import read_unet, sample_shape

_REMEDY = "mend it, or sample this model with diffusers"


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
        if "scheduler" in parts:
            config = {"_class_name": index["scheduler"][-1]} | config
        if extra := parts - {"unet", "scheduler"}:
            raise ValueError(
                f"{folder} also needs its {', '.join(sorted(extra))}; "
                "load it with diffusers and wrap its network in dualkern.Denoiser"
            )
    config = {} if scheduler_file is None else class_defaults(config) | config
    with blamed_on(scheduler_file or folder, _REMEDY):
        if schedule is None or prediction is None:
            check_discrete(config, whole=schedule is None)
        if setting(config, "thresholding"):
            raise ValueError("it asks for dynamic thresholding, which is not supported")
        schedule = schedule_from_config(config) if schedule is None else schedule
        kinds = [prediction] if prediction else [setting(config, "prediction_type"), "dual"]
        clip = setting(config, "clip_sample_range") if setting(config, "clip_sample") else None
        variance = setting(config, "variance_type")
    unet = read_unet(unet_file.parent)

    channels, outputs = unet.config.in_channels, unet.config.out_channels
    layouts = {output_channels(channels, *pair): pair for pair in product(kinds, (False, True))}
    if outputs not in layouts:
        raise ValueError(
            f"the U-Net in {folder} has {outputs} outputs; a model that predicts "
            f"{' or '.join(kinds)} has one of {', '.join(map(str, layouts))}"
        )
    prediction, learned_variance = layouts[outputs]
    if learned_variance and variance == "learned":
        raise ValueError(f"{folder} has variance_type 'learned'; only 'learned_range' is supported")
    classes = [str(index) for index in range(unet.config.num_class_embeds or 0)]
    return Denoiser(
        *(unet, schedule, prediction, sample_shape(unet)),
        clip=clip,
        classes=classes,
        learned_variance=learned_variance,
    )


def _find(folder: Path, subfolder: str, name: str) -> Path | None:
    return next((p for p in (folder / subfolder / name, folder / name) if p.is_file()), None)
