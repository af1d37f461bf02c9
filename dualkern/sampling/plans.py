"""From a sampler's settings to what it runs: timesteps, a table, and any gate that is imposed."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from ..models import Denoiser
from ..models.tables import Table
from ..ops.checks import check_clip, check_eta
from ..schedule import check_count
from . import defaults
from .solvers import solver_table, tuned_table

TUNED = "tuned"
Gate = str | Sequence[float]


class Request(NamedTuple):
    steps: int
    solver: str | None
    spacing: str | None
    eta: float
    clip: float | None
    clip_mode: str
    timesteps: Sequence[int] | None
    gate: Gate
    guidance: float = 1.0


class Plan(NamedTuple):
    table: Tensor
    timesteps: list[int]
    clip: float
    keep: bool
    gates: list[float] | None  # x̂'s weight at each step, in place of the network's
    learned_variance: bool  # whether the network scales the noise
    adapter: Mapping[str, Tensor] | None  # in place of the model's own
    options: dict[str, Any]  # what decides the samples, for a job or a score to record


def make_plan(model: Denoiser, request: Request, fitted: Table | None) -> Plan:
    steps, solver, spacing, eta, clip, clip_mode, timesteps, gate, _ = request
    (bound, keep), eta = check_clip(clip, clip_mode), check_eta(eta)
    spaced: Any
    if fitted is not None:
        chosen = _checked_timesteps(fitted.timesteps, model)
        table = tuned_table(fitted, model.schedule, model.prediction)
        solver, spaced = TUNED, chosen
    else:
        solver = solver or (defaults.NOISY_SOLVER if eta else defaults.SOLVER)
        spacing = spacing or defaults.SPACINGS.get(solver, defaults.OTHER_SPACING)
        spaced = model.schedule.timesteps(steps, spacing) if timesteps is None else timesteps
        chosen = _checked_timesteps(spaced, model)
        table = solver_table(solver, model.schedule, chosen, model.prediction, eta, keep)
        spaced = spacing if timesteps is None else chosen
    gates = _imposed_gates(gate, chosen, model)
    options = {
        **{"steps": len(chosen), "spacing": spaced, "solver": solver},
        "table": None if fitted is None else fitted.digest,
        **{"eta": eta, "clip": bound or None, "clip_mode": clip_mode},
        "gate": gate if isinstance(gate, str) else gates,
    }
    learned_variance = model.learned_variance and solver == "ddpm"
    adapter = None if fitted is None else fitted.adapter
    return Plan(table, chosen, bound, keep, gates, learned_variance, adapter, options)


def offered_table(model: Denoiser, request: Request) -> Table | None:
    """A table serves only the very settings that it was fitted under."""
    if request.solver not in (None, TUNED):
        return None
    if request.timesteps is None:
        check_count(request.steps, "steps", most=len(model.schedule))
    table = model.tables.get(request.steps)
    if table is None:
        if request.solver == TUNED:
            raise ValueError(
                f"the model has no table for {request.steps} steps; `dualkern tune` fits one"
            )
        return None
    differs = {
        "spacing": request.spacing is not None,
        "timesteps": request.timesteps is not None,
        "eta": request.eta != 0,
        "clip": request.clip != table.clip,
        "clip_mode": request.clip_mode != "rederive",
        "gate": request.gate != "learned",
        "guidance": request.guidance != table.guidance,
    }
    conflicts = [name for name, conflict in differs.items() if conflict]
    if conflicts and request.solver == TUNED:
        raise ValueError(f"the table was not fitted for this {conflicts[0]}; choose another solver")
    return None if conflicts else table


def _imposed_gates(gate: Gate, timesteps: list[int], model: Denoiser) -> list[float] | None:
    """None also for "mean", which has to be measured."""
    if gate == "learned":
        return None
    if model.prediction != "dual":
        raise ValueError("only a dual model has a gate; `dualkern upgrade` makes one")
    if gate == "mean":
        return None
    if gate in ("x", "eps"):
        return [float(gate == "x")] * len(timesteps)
    if isinstance(gate, str) and re.fullmatch(r"switch:\d+", gate):
        switch = int(gate.removeprefix("switch:"))
        check_count(switch, "the gate's switch", least=0, most=len(model.schedule))
        return [float(t >= switch) for t in timesteps]
    listed = isinstance(gate, Sequence) and len(gate) == len(timesteps)
    if listed and all(isinstance(r, Real) and 0 <= float(r) <= 1 for r in gate):
        return [float(r) for r in gate]
    raise ValueError(
        f"gate must be learned, x, eps, mean, switch:T or {len(timesteps)} numbers from 0 to 1; "
        f"got {gate!r}"
    )


def _checked_timesteps(timesteps: Sequence[int], model: Denoiser) -> list[int]:
    values = list(timesteps)
    for t in values:
        check_count(t, "each of timesteps", least=0, most=len(model.schedule) - 1)
    if not values or any(t <= t_prev for t, t_prev in pairwise(values)):
        raise ValueError(f"timesteps must be a strictly falling list, not empty; got {values}")
    if values[0] > model.schedule.last_timestep(model.prediction):
        raise ValueError(
            f"an epsilon model cannot start at t = {values[0]}, where the schedule has no signal; "
            "use spacing='leading' or lower timesteps"
        )
    return [int(t) for t in values]
