"""Judges tables on noises that they were not fitted to."""

import copy
from dataclasses import replace

import torch

from ..models import Denoiser
from ..models.tables import Table
from ..sampling import Sampler, defaults
from .bands import distance
from .critic import Critic, gap
from .teacher import Cases, Teacher


def untuned(model: Denoiser, steps: int) -> Sampler:
    return Sampler(model, steps, defaults.SOLVER)


def against_teacher(
    model: Denoiser, table: Table, teacher: Teacher, detail: float
) -> dict[str, object]:
    wanted = teacher.at(-1)
    samplers = {"tuned": _tuned(model, table), "untuned": untuned(model, len(table.timesteps))}
    ends = {name: teacher.cases.states(sampler)[-1] for name, sampler in samplers.items()}
    distances = {name: distance(x, wanted, model.channel_dim, detail) for name, x in ends.items()}
    return {
        "held_out": len(wanted),
        "distance": distances,
        "squared_error": {name: float((x - wanted).square().mean()) for name, x in ends.items()},
        "better": distances["tuned"] < distances["untuned"],
    }


def nearer_to_data(
    model: Denoiser, table: Table, matched: Table, cases: Cases, critic: Critic
) -> Table:
    with torch.no_grad():
        before, after = (
            float(gap(critic(cases.states(_tuned(model, each))[-1]))) for each in (table, matched)
        )
    outcome = {"held_out": len(cases.x_T), "before": before, "after": after, "kept": after < before}
    record = {**table.record, "match": critic.record | outcome}
    return replace(matched if after < before else table, record=record)


def _tuned(model: Denoiser, table: Table) -> Sampler:
    trial = copy.copy(model)
    trial.tables = {len(table.timesteps): table}
    return Sampler(trial, len(table.timesteps), "tuned")
