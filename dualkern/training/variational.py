"""Objectives with the likelihood bound in them."""

from typing import NamedTuple

from torch import Tensor, nn

from ..bound import draw_timesteps, prior_bits, timestep_bits
from ..coefficients import SPREAD
from ..learned_schedule import LearnedSchedule
from ..models import Denoiser
from ..ops import ddim_step, q_sample
from ..schedule import Schedule
from .importance import Importance
from .objective import Objective, Trainable
from .recipe import Recipe

VARIANCE_WEIGHT, NARROWEST_RANGE = 0.03, 0.002


class BoundLoss(NamedTuple):
    """The bound and its three parts are unbiased estimates, in bits per dimension."""

    total: Tensor
    bound: Tensor
    prior: Tensor
    denoising: Tensor
    reconstruction: Tensor


def objective_for(model: Denoiser, recipe: Recipe) -> Trainable:
    if recipe.objective == "simple":
        return Objective(model, recipe.weighting)
    return BoundObjective(model, recipe)


class BoundObjective(Objective):
    """The bound alone, or the squared errors and a small multiple of it."""

    boosts: Tensor

    def __init__(self, model: Denoiser, recipe: Recipe) -> None:
        super().__init__(model, recipe.weighting)
        if model.schedule.last_timestep(model.prediction) < max(len(model.schedule) - 1, 1):
            raise ValueError(
                "the bound needs two timesteps or more, and a model that can estimate x0 at each; "
                "use the simple objective"
            )
        self.terms, self.hybrid = BoundLoss, recipe.objective == "hybrid"
        self.bound_weight = recipe.bound_weight if self.hybrid else 1.0
        boosts = _variance_boosts(model.schedule) * (recipe.weighting != "paper")
        self.register_buffer("boosts", boosts.float(), persistent=False)
        self.importance = Importance(len(model.schedule))
        self.learned = LearnedSchedule(model.schedule) if recipe.schedule == "learned" else None

    def forward(  # type: ignore[override]
        self, x0: Tensor, noise: Tensor, quantile: Tensor, **cond: Tensor
    ) -> BoundLoss:
        model = self.model
        schedule: Schedule = model.schedule if self.learned is None else self.learned()
        t, weights = draw_timesteps(self.importance.probabilities(), quantile)
        x_t = q_sample(x0, noise, t, schedule)
        out, variance = model.split(model(x_t, t, **cond), x_t)
        estimate = ddim_step(out, x_t, t, -1, schedule, model.prediction)
        if stops_mean := self.hybrid and variance is not None:
            estimate = estimate.detach()  # the squared errors train the mean
        bits = timestep_bits(x0, estimate, variance, t, schedule)

        losses = self.bound_weight * bits
        if stops_mean:  # adds to the variance's gradient, and nothing to the value
            losses = losses + self.boosts[t] * (bits - bits.detach())
        if self.hybrid:
            losses = losses + self.errors(out, x0, noise, t, "none").total / len(schedule)
        self.importance.record(t, losses)
        prior, bits = prior_bits(x0, schedule).mean(), weights * bits
        total = (weights * losses).mean() + self.bound_weight * prior
        parts = prior, (bits * (t > 0)).mean(), (bits * (t == 0)).mean()
        return BoundLoss(*[term.float() for term in (total, prior + bits.mean(), *parts)])

    def tallies(self) -> list[Tensor]:
        return [self.importance.tallies]

    def finish_step(self) -> None:
        self.importance.update()

    def trained_model(self) -> Denoiser:
        if self.learned is not None:
            self.model.schedule = self.learned.fixed()
        return self.model


def _variance_boosts(schedule: Schedule) -> Tensor:
    """Weights of the denoising terms that teach v alike at each t, without moving its optimum.

    A term's pull on v falls with the square of log(β/β̃). Under the bound alone v drifts at most
    timesteps, which costs the bound nothing, but leaves noise in samples of few steps.
    """
    ranges = 2 * schedule.levels[1:, SPREAD].log().diff()
    boosts = VARIANCE_WEIGHT / (ranges.square() + NARROWEST_RANGE**2) / len(schedule)
    return nn.functional.pad(boosts, (1, 0))
