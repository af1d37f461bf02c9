import json
from collections.abc import Generator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import read_images
from ..models import Denoiser, save
from ..models.files import replace_weights
from ..models.unet import build_unet
from ..schedule import Schedule
from ..storage import require_unused
from .batches import draw_batch
from .ema import Ema
from .objective import Objective
from .recipe import Recipe

LOG_EVERY, SAVE_EVERY = 50, 500


class Progress(NamedTuple):
    step: int
    loss: Any  # tensors on the device: reading one waits for it
    model: Denoiser  # the running average


def train(
    data: str | PathLike[str],
    out: str | PathLike[str],
    recipe: Recipe | None = None,
    device: torch.device | str = "cpu",
) -> Generator[Progress, None, None]:
    """Train a dual model into a new folder, yielding after each step.

    The folder opens with `load` at any time. It is brought up to date every 500 steps, at the
    end, and when the caller stops early.
    """
    recipe, run = recipe or Recipe(), Path(out)
    require_unused(run, "choose another folder for this run")
    images = read_images(Path(data), recipe.size).to(device)
    model = _new_model(recipe, images)
    ema = Ema(model, recipe.ema_decay)
    optimizer = torch.optim.Adam(model.parameters(), recipe.learning_rate, fused=True)
    objective = Objective(model, recipe.weighting).to(device)
    save(ema.model, run, training={"data": Path(data).name, **asdict(recipe)})

    recent = []
    try:
        for step in range(1, recipe.steps + 1):
            warmth = min(1.0, step / max(recipe.warmup, 1))
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * warmth
            x0, noise, t = draw_batch(
                images, recipe.batch_size, len(model.schedule), recipe.seed, step - 1
            )
            loss = objective(x0, noise, t)
            loss.total.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.gradient_clip)
            optimizer.step()
            optimizer.zero_grad()
            ema.update()

            recent.append(torch.stack(loss).detach())
            if step % LOG_EVERY == 0 or step == recipe.steps:
                _log(run, step, loss._fields, torch.stack(recent).mean(0))
                recent.clear()
            if step % SAVE_EVERY == 0 or step == recipe.steps:
                _save_if_finite(ema, run)
            yield Progress(step, loss._make(term.detach() for term in loss), ema.model)
    except (KeyboardInterrupt, GeneratorExit):
        _save_if_finite(ema, run)
        raise


def _new_model(recipe: Recipe, images: Tensor) -> Denoiser:
    from ..models.fused import fuse

    channels, *size = images.shape[1:]
    outputs = 2 * channels + 1 if recipe.prediction == "dual" else channels
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        unet = fuse(build_unet(recipe.preset, channels, outputs, size))
    unet.to(images.device, memory_format=torch.channels_last)
    return Denoiser(unet, Schedule.linear(), recipe.prediction, images.shape[1:], clip=1.0)


def _log(run: Path, step: int, names: tuple[str, ...], means: Tensor) -> None:
    if not means.isfinite().all():
        raise FloatingPointError(
            f"the loss was not finite by step {step}; {run} keeps the last good weights"
        )
    line = {"step": step, **dict(zip(names, means.tolist(), strict=True))}
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def _save_if_finite(ema: Ema, run: Path) -> None:
    if not torch.nn.utils.get_total_norm(ema.model.parameters()).isfinite():
        raise FloatingPointError(f"the weights are not finite; {run} keeps the last good ones")
    replace_weights(ema.model, run, step=str(ema.updates))
