"""Times the bound's plain-torch paths, eager and compiled, beside the step that each is part of.

Run it as `python -m dualkern.bench.bound`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bound import denoising_bits, noise_scale, timestep_bits
from ..learned_schedule import LearnedSchedule
from ..ops import dual_x0, q_sample
from ..sampling import Sampler
from ..training import Recipe, tune_process
from ..training.start import find_origin, new_model
from ..training.trainer import Trainer
from ..training.variational import objective_for
from .timing import Timing, time_interleaved

SHAPE, SAMPLER_STEPS = (1, 28, 28), 10


def measure(device: torch.device, seconds: float) -> dict[str, tuple[Timing, Timing, float]]:
    """For each path: eager, compiled, and the microseconds of a whole step of `tiny`."""
    recipe = Recipe(learn_variance=True)
    model = new_model(recipe, find_origin(recipe), SHAPE, []).to(device)
    schedule, learned = model.schedule, LearnedSchedule(model.schedule).to(device)
    x0, noise, v = torch.randn(3, recipe.batch_size, *SHAPE, device=device).tanh()
    estimate, v = (x0 + noise / 100).requires_grad_(), v.clone().requires_grad_()
    out = torch.cat([x0, noise, noise], 1).requires_grad_()
    t = torch.arange(len(x0), device=device)
    later, levels = t + 1, schedule.levels_on(device)

    def through_schedule() -> Tensor:
        now = learned()
        return dual_x0(out, q_sample(x0, noise, t, now), t, now)

    trainer = Trainer(objective_for(model, recipe).to(device), recipe)
    batch = {"x0": x0, "noise": noise, "quantile": t / len(t)}
    sampler = Sampler(model, SAMPLER_STEPS, "ddpm")
    steps = {"train": lambda: trainer.update(trainer.differentiate(batch))}
    steps["sample"] = partial(sampler, noise)  # type: ignore[assignment]
    paths: dict[str, tuple[Callable[[], Tensor], str]] = {
        "terms": (lambda: timestep_bits(x0, estimate, v, t, schedule), "train"),
        "schedule": (through_schedule, "train"),
        "denoising": (lambda: denoising_bits(x0, estimate, v, later, schedule), "sample"),
        "noise": (lambda: noise * noise_scale(v, later, t, levels), "sample"),
    }
    variants: dict[str, Callable[[], Any]] = dict(steps)
    for name, (path, step) in paths.items():
        variants[name] = partial(_run, path, step == "train")
        variants[f"compiled {name}"] = partial(_run, torch.compile(path), step == "train")
    found = time_interleaved(variants, device, seconds)
    whole = {"train": found["train"].median_us, "sample": found["sample"].median_us / SAMPLER_STEPS}
    return {
        name: (found[name], found[f"compiled {name}"], whole[step])
        for name, (_, step) in paths.items()
    }


def _run(path: Callable[[], Tensor], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        result = path()
        if backward:
            result.sum().backward()


if __name__ == "__main__":
    tune_process()
    chosen = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, (eager, compiled, step_us) in measure(chosen, seconds=5.0).items():
        print(
            f"{name}: eager {eager.median_us:.0f} µs (spread {eager.spread:.0%}), compiled "
            f"{compiled.median_us:.0f} µs; {eager.median_us / step_us:.2%} of {step_us:.0f} µs"
        )
