"""What training minimises: from a batch to its loss terms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..coefficients import COLUMNS, step_row
from ..models import Denoiser
from ..ops import Loss, dual_loss, q_sample
from ..schedule import Schedule

WEIGHTINGS = ("balanced", "uniform", "paper", "min-snr")
SNR_CAP = 5.0  # Hang et al.'s γ


class BaselineLoss(NamedTuple):
    total: Tensor
    error: Tensor  # the output's squared error, unweighted


class Trainable(nn.Module):
    """Holds all that is trained. The loop optimises, averages and saves whatever is in here.

    `forward` returns a `terms`, a named tuple of scalars: the first is minimised, and all are
    logged. It must not wait for the device, so that a CUDA graph can hold it.
    """

    def __init__(self, model: Denoiser, terms: Any) -> None:
        super().__init__()
        self.model, self.terms = model, terms

    def tallies(self) -> list[Tensor]:
        """What `forward` adds to. The loop zeroes them before a step, and sums them over ranks."""
        return []

    def finish_step(self) -> None:
        """Called once the weights are updated, with the whole batch in the tallies."""

    def trained_model(self) -> Denoiser:
        """The model with all that has been learned, to be sampled or saved."""
        return self.model


class Objective(Trainable):
    """The squared errors of the network's outputs."""

    weights: Tensor
    targets: Tensor

    def __init__(self, model: Denoiser, weighting: str) -> None:
        super().__init__(model, Loss if model.prediction == "dual" else BaselineLoss)
        weights = loss_weights(model.schedule, model.prediction, weighting)
        self.register_buffer("weights", weights.float(), persistent=False)
        if model.prediction != "dual":
            targets = _targets(model.schedule, model.prediction)
            self.register_buffer("targets", targets.float(), persistent=False)

    def forward(self, x0: Tensor, noise: Tensor, t: Tensor, **cond: Tensor) -> Loss | BaselineLoss:
        out = self.model(q_sample(x0, noise, t, self.model.schedule), t, **cond)
        return self.errors(out, x0, noise, t, "mean")

    def errors(
        self, out: Any, x0: Tensor, noise: Tensor, t: Tensor, reduction: str
    ) -> Loss | BaselineLoss:
        weights = self.weights[:, t].unbind()
        if self.model.prediction == "dual":
            return dual_loss(out, x0, noise, t, self.model.schedule, weights, reduction)
        of_x0, of_noise = self.targets[:, t, None, None, None]
        errors = (out - (of_x0 * x0 + of_noise * noise)).square().mean((1, 2, 3))
        terms = weights[0] * errors, errors
        return BaselineLoss(*[term.mean() if reduction == "mean" else term for term in terms])


def loss_weights(schedule: Schedule, prediction: str, weighting: str) -> Tensor:
    """A row for each term of the loss, and a column for each timestep."""
    t = torch.arange(len(schedule), device="cpu")
    row = step_row(schedule.levels, t, t - 1, eta=1.0, column=COLUMNS[prediction])
    snr, one = (row.signal / row.spread) ** 2, torch.ones_like(row.signal)
    # Times these, each term becomes the squared error of an estimate of x0.
    as_x0 = row.from_head[None] ** 2
    if prediction == "dual":
        as_x0 = torch.stack([one, as_x0[0], row.clipped**-2])
    if weighting == "min-snr":
        return snr.clamp(max=SNR_CAP) * as_x0
    if weighting == "paper" or prediction != "dual":
        return torch.ones_like(as_x0)
    # A good estimate errs by about 1/(1 + SNR), so "balanced" makes L_μ alike at every t.
    return torch.stack([one, one, as_x0[2] * (1 + snr if weighting == "balanced" else one)])


def _targets(schedule: Schedule, prediction: str) -> Tensor:
    """The right output is a sum of x0 and the noise: their two weights at each timestep."""
    t = torch.arange(len(schedule), device="cpu")
    row = step_row(schedule.levels, t, t - 1, eta=1.0)
    zero = torch.zeros_like(row.signal)
    pairs = {
        "epsilon": (zero, zero + 1),
        "sample": (zero + 1, zero),
        "v_prediction": (-row.spread, row.signal),
        "mean": (row.image * row.signal + row.clipped, row.image * row.spread),
    }
    return torch.stack(pairs[prediction])
