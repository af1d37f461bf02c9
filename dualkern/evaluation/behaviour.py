"""What a model does along its runs and on noised images: the numbers behind the figures."""

from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor

from ..models import Denoiser
from ..ops import q_sample
from ..sampling import Sampler, Trace
from ..sampling.guidance import LABELS
from ..sampling.noise import fill_normal, image_generators
from .real import RealImages


class Behaviour(NamedTuple):
    timesteps: list[int]
    names: list[str]  # of the kinds of estimate
    run: Trace  # on the host
    errors: Tensor  # steps × kinds: the mean squared error of x0, on noised images
    errors_on: str

    def summary(self) -> dict[str, object]:
        estimates = self.run.estimates.flatten(3)
        by_kind = {
            "error": self.errors,
            "mean": estimates.mean((2, 3)),
            "variance": estimates.var(3, correction=0).mean(2),
        }
        gates = self.run.gates
        return {
            "timesteps": self.timesteps,
            "errors_on": self.errors_on,
            "gate": None if gates is None else gates.flatten(1).mean(1).tolist(),
            **{key: dict(zip(self.names, x.T.tolist(), strict=True)) for key, x in by_kind.items()},
        }


def observe(
    model: Denoiser, data: str | PathLike[str] | None, num: int, steps: int, seed: int
) -> Behaviour:
    if model.shape is None:
        raise ValueError("the model has no shape: pass shape= to Denoiser")
    real = None if data is None else RealImages(model, data, seed)(torch.arange(num))
    last = model.schedule.last_timestep(model.prediction)
    timesteps = [t for t in model.schedule.timesteps(steps, "linspace") if t <= last]
    sampler = Sampler(model, timesteps=timesteps, solver="ddim")
    generators = image_generators(seed, range(num), sampler.device)

    def noise() -> Tensor:
        return fill_normal(torch.empty(num, *model.shape or (), device=sampler.device), generators)

    run = sampler.trace(noise())
    x0, labels = real or (run.states[-1], None)
    x0, cond = x0.to(sampler.device), {} if labels is None else {LABELS: labels}
    errors = []
    for t in timesteps:
        one_step = Sampler(model, timesteps=[t], solver="ddim")
        estimates = one_step.trace(q_sample(x0, noise(), t, model.schedule), cond).estimates[0]
        errors.append((estimates - x0).square().flatten(1).mean(1))
    return Behaviour(
        timesteps,
        ["blend", "x0 head", "from ε head"] if model.prediction == "dual" else ["estimate"],
        Trace(
            run.states.cpu(), run.estimates.cpu(), None if run.gates is None else run.gates.cpu()
        ),
        torch.stack(errors).cpu(),
        "the model's own samples" if data is None else "the data",
    )
