import json
from collections.abc import Generator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..coefficients import step_row
from ..data import read_images
from ..models import Denoiser, save
from ..models.files import replace_weights
from ..models.unet import dual_unet
from ..ops import Loss, dual_loss, q_sample
from ..schedule import Schedule
from ..storage import require_unused
from .batches import draw_batch
from .ema import Ema
from .recipe import Recipe

LOG_EVERY, SAVE_EVERY = 50, 500


class Progress(NamedTuple):
    step: int
    loss: Loss  # tensors on the device: reading one waits for it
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
    gate_weights = _gate_weights(model.schedule, recipe.gate_weight).to(device)
    save(ema.model, run, training={"data": Path(data).name, **asdict(recipe)})

    recent = []
    try:
        for step in range(1, recipe.steps + 1):
            warmth = min(1.0, step / max(recipe.warmup, 1))
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * warmth
            x0, noise, t = draw_batch(
                images, recipe.batch_size, len(model.schedule), recipe.seed, step - 1
            )
            out_heads = model(q_sample(x0, noise, t, model.schedule), t)
            loss = dual_loss(out_heads, x0, noise, t, model.schedule, (1, 1, gate_weights[t]))
            loss.total.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.gradient_clip)
            optimizer.step()
            optimizer.zero_grad()
            ema.update()

            recent.append(torch.stack(loss).detach())
            if step % LOG_EVERY == 0 or step == recipe.steps:
                _log(run, step, torch.stack(recent).mean(0))
                recent.clear()
            if step % SAVE_EVERY == 0 or step == recipe.steps:
                _save_if_finite(ema, run)
            yield Progress(step, Loss(*(term.detach() for term in loss)), ema.model)
    except (KeyboardInterrupt, GeneratorExit):
        _save_if_finite(ema, run)
        raise


def _new_model(recipe: Recipe, images: Tensor) -> Denoiser:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        unet = dual_unet(recipe.preset, *images.shape[1:])
    unet.to(images.device, memory_format=torch.channels_last)
    return Denoiser(unet, Schedule.linear(), "dual", images.shape[1:], clip=1.0)


def _gate_weights(schedule: Schedule, kind: str) -> Tensor:
    """λ_μ at each timestep. "uniform" cancels the loss's B², which moves no optimum."""
    t = torch.arange(len(schedule))
    b = step_row(schedule.levels, t, t - 1, eta=1.0).clipped
    return (b**-2 if kind == "uniform" else torch.ones_like(b)).float()


def _log(run: Path, step: int, means: Tensor) -> None:
    if not means.isfinite().all():
        raise FloatingPointError(
            f"the loss was not finite by step {step}; {run} keeps the last good weights"
        )
    line = {"step": step, **dict(zip(Loss._fields, means.tolist(), strict=True))}
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def _save_if_finite(ema: Ema, run: Path) -> None:
    if not torch.nn.utils.get_total_norm(ema.model.parameters()).isfinite():
        raise FloatingPointError(f"the weights are not finite; {run} keeps the last good ones")
    replace_weights(ema.model, run, step=str(ema.updates))
