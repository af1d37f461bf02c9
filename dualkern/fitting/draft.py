"""A table while it is being fitted, and runs of it that keep what each step saw."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..coefficients import ESTIMATES, REACH
from ..models import Denoiser
from ..sampling import Sampler
from .teacher import Cases


class Step(NamedTuple):
    x: Tensor
    estimates: Tensor  # kinds × x's shape, clipped


class Draft(NamedTuple):
    timesteps: list[int]
    weights: list[Tensor]  # of each step's columns

    def ending_in(self, last: Tensor) -> "Draft":
        return self._replace(weights=[*self.weights[: len(self.timesteps) - 1], last])

    def as_table(self) -> tuple[Tensor, Tensor]:
        """A table's `image` and `weights`."""
        kinds = len(self.weights[0]) - 1
        table = torch.zeros(len(self.timesteps), REACH, ESTIMATES, dtype=torch.float64)
        for row, weights in zip(table, self.weights, strict=True):
            row[: len(weights[1:]) // kinds, :kinds] = weights[1:].view(-1, kinds)
        return torch.stack([weights[0] for weights in self.weights]), table


def clipped(model: Denoiser, x: Tensor) -> Tensor:
    return x.clamp(-model.clip, model.clip) if model.clip else x


def step_at(model: Denoiser, cases: Cases, x: Tensor, t: int) -> Step:
    one_step = Sampler(model, solver="ddim", timesteps=[t])
    estimates = torch.cat([run.estimates[0] for run in cases.traces(one_step, x)], 1)
    return Step(x, clipped(model, estimates))


def columns(steps: Sequence[Step]) -> list[Tensor]:
    """What the last of these steps may weigh: its state, then the estimates, newest first."""
    return [steps[-1].x, *(kind for step in steps[::-1][:REACH] for kind in step.estimates)]


def combined(weights: Tensor, images: Sequence[Tensor]) -> Tensor:
    terms = zip(weights.to(images[0]), images, strict=True)
    return torch.stack([weight * image for weight, image in terms]).sum(0)


def follow(model: Denoiser, cases: Cases, draft: Draft, known: Sequence[Step] = ()) -> list[Step]:
    """`known` are the first steps, where another run has taken the same ones."""
    steps = list(known)
    for t in draft.timesteps[len(steps) :]:
        x = combined(draft.weights[len(steps) - 1], columns(steps)) if steps else cases.x_T
        steps.append(step_at(model, cases, x, t))
    return steps


def directions(images: Sequence[Tensor]) -> Tensor:
    """Rows of weights whose sums are unrelated, and of strength 1 or less."""
    flat = torch.stack(tuple(images)).flatten(1).double()
    products = (flat @ flat.T / flat.shape[1]).cpu()
    steadied = products + torch.diag(1e-4 * products.diag() + 1e-12)
    return torch.linalg.inv(torch.linalg.cholesky(steadied))
