"""Times our training step beside a plain diffusers loop on the same network, data and loss."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Images, to_signal
from ..models.unet import build_unet
from ..ranks import ALONE
from ..schedule import Schedule
from ..training import Recipe
from ..training.batches import batches
from ..training.objective import Objective
from ..training.start import find_origin, new_model
from ..training.trainer import Trainer
from . import plain
from .memory import peak_bytes
from .timing import time_interleaved

OURS, PEERS = "dualkern", ("eager-nchw", "eager-channels-last", "compile")
TIMES_FASTEST = 2.0

Step = Callable[[], Tensor]  # takes one, and returns its loss


def case(preset: str, device: torch.device, batch_size: int | None = None, **more: Any) -> Recipe:
    """The preset's recipe, with a plain loop's loss, and batches that a CPU can time."""
    usual = Recipe(preset).batch_size
    if batch_size is None:
        batch_size = min(usual, 32) if device.type == "cpu" and preset != "tiny" else usual
    return Recipe(preset, batch_size=batch_size, conditional=False, weighting="paper", **more)


def builders(recipe: Recipe, device: torch.device) -> dict[str, Callable[[], Step]]:
    side = recipe.size or find_origin(recipe).config.get("sample_size")
    if not isinstance(side, int):
        raise ValueError(f"{recipe.preset} has no square sample_size; choose a size")
    shape = (4 * recipe.batch_size, side, side, 3)
    with TemporaryDirectory() as folder:
        path = Path(folder, "images.npy")
        np.save(path, np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        images = Images(path)
    peers = {name: partial(_plain_loop, recipe, images, device, name) for name in PEERS}
    return {OURS: partial(_our_loop, recipe, images, device), **peers}


def measure(
    recipe: Recipe, device: torch.device, seconds: float, peers: tuple[str, ...] = PEERS
) -> dict[str, Any]:
    build = builders(recipe, device)
    timings = time_interleaved({name: build[name]() for name in (OURS, *peers)}, device, seconds)
    memory = {name: _peak(build[name], device) for name in timings}
    speed = {name: recipe.batch_size / x.median_us * 1e6 for name, x in timings.items()}
    fastest = max(peers, key=speed.__getitem__)
    speedup, over_memory = speed[OURS] / speed[fastest], memory[OURS] / memory[fastest]
    shown = ("preset", "size", "batch_size", "precision", "accumulate", "compile")
    return {
        **{name: getattr(recipe, name) for name in shown},
        "images_per_second": {name: round(value, 2) for name, value in speed.items()},
        "spread": {name: round(timing.spread, 2) for name, timing in timings.items()},
        "peak_mb": {name: round(value / 1e6, 1) for name, value in memory.items()},
        "fastest_peer": fastest,
        "times_fastest": round(speedup, 2),
        "memory_over_fastest": round(over_memory, 2),
        "target_met": speedup >= TIMES_FASTEST and over_memory <= 1,
    }


def _peak(build: Callable[[], Step], device: torch.device) -> int:
    """From nothing, so that weights, optimizer, average and a graph's own memory all count."""

    def two_steps() -> None:
        step = build()
        step()
        step()  # the first makes the optimizer's state only at its end

    gc.collect()
    return peak_bytes(two_steps, device)


def _our_loop(recipe: Recipe, images: Images, device: torch.device) -> Step:
    model = new_model(recipe, find_origin(recipe), images.shape, [])
    trainer = Trainer(Objective(model, recipe.weighting).to(device), recipe)
    feed = batches(images, recipe, len(model.schedule), range(10**9), device, ALONE)

    def step() -> Tensor:
        terms = trainer.differentiate(next(feed))
        trainer.update(terms)
        return terms[0]

    return step


def _plain_loop(recipe: Recipe, images: Images, device: torch.device, name: str) -> Step:
    """With torch's and diffusers' fast options on, the data on the device, and no waiting."""
    from diffusers import DDPMScheduler
    from diffusers.training_utils import EMAModel

    layout = torch.contiguous_format if name == "eager-nchw" else torch.channels_last
    unet = build_unet(find_origin(recipe).config, 3, 7, images.size)
    unet.to(device, memory_format=layout)
    scheduler, tables = DDPMScheduler(), plain.tables(Schedule.linear(), 1, 1.0, device)
    optimizer = torch.optim.Adam(unet.parameters(), recipe.learning_rate, fused=True)
    ema = EMAModel(unet.parameters(), recipe.ema_decay, foreach=True)
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "float16")
    half = None if recipe.precision == "float32" else getattr(torch, recipe.precision)
    pixels, turns = images.read(range(len(images))).to(device), recipe.accumulate or 1

    def loss_of(x_t: Tensor, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        with torch.autocast(device.type, half, bool(half)):
            out = unet(x_t, t).sample
        return plain.dual_loss(out, x0, noise, t, tables)

    if name == "compile":
        # Its CUDA graphs would overwrite the gradients that an earlier turn left.
        mode = "reduce-overhead" if device.type == "cuda" and turns == 1 else None
        loss_of = torch.compile(loss_of, dynamic=False, mode=mode)

    def step() -> Tensor:
        chosen = torch.randint(len(pixels), (recipe.batch_size,), device=device)
        for some in chosen.chunk(turns):
            x0 = to_signal(pixels[some]).contiguous(memory_format=layout)
            noise = torch.randn_like(x0)
            t = torch.randint(len(scheduler), (len(x0),), device=device)
            loss = loss_of(scheduler.add_noise(x0, noise, t), x0, noise, t)
            scaler.scale(loss / turns).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(unet.parameters(), recipe.gradient_clip, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        ema.step(unet.parameters())
        return loss.detach()

    return step
