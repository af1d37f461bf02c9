"""diffusers' schedulers, driving the same fused network as our samplers do."""

from typing import Any

import diffusers
from torch import Tensor

import dualkern as dk
from dualkern.sampling.network import Network

from .rows import Row

SCHEDULERS = {
    "DDIM": "DDIMScheduler",
    "DPM-Solver++": "DPMSolverMultistepScheduler",
    "UniPC": "UniPCMultistepScheduler",
    "DEIS": "DEISMultistepScheduler",
}


def peer_row(
    model: dk.Denoiser, steps: int, name: str, spacing: str, order: int = 2, clip: bool = True
) -> Row:
    """Thresholding at 1 is the multistep schedulers' way to clip the estimate of x0."""
    config: dict[str, Any] = {f"use_{spacing}_sigmas": True}
    if spacing in ("leading", "trailing", "linspace"):
        config = {"timestep_spacing": spacing}
    each_step = {}
    if name == "DDIM":
        config["clip_sample"], each_step["use_clipped_model_output"] = clip, True
    else:
        config |= {"solver_order": order, "thresholding": clip}

    def solve(x: Tensor) -> Tensor:
        scheduler = getattr(diffusers, SCHEDULERS[name])(**config)
        scheduler.set_timesteps(steps)
        network = Network(model, scheduler.timesteps.tolist())
        with network.running(x):
            for t in scheduler.timesteps:
                x = scheduler.step(network(x, t.expand(len(x))), t, x, **each_step).prev_sample
        return x

    series = f"{name} {spacing}{f' order {order}' * (order != 2)}{' unclipped' * (not clip)}"
    return Row(series, steps, model, solve, {"scheduler": SCHEDULERS[name], **config})
