"""All that happens along a run, for fitting and for pictures."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import reference
from ..coefficients import Row
from ..models import Denoiser
from .noise import Generators, fill_normal, image_generators
from .program import Program

MEAN_GATE_SAMPLES = 16


class Trace(NamedTuple):
    """Each tensor's first dimension is the step."""

    states: Tensor  # x_T first; one more than there are steps
    estimates: Tensor  # steps × kinds × ...: the unclipped m, then a dual model's x̂ and x_ε
    gates: Tensor | None  # x̂'s weight in m. Guidance leaves m alone, and no gate


def trace(program: Program, generators: Generators) -> Trace:
    states, estimates, gates = [program.x.clone()], [], []
    for index in range(len(program.timesteps)):
        program.load(index, generators)
        inputs, options = program.predict()
        row = Row(*program.rows[0, : len(Row._fields)])
        estimates.append(torch.stack(reference.estimates(inputs, options, row)))
        if options.dual:
            gates.append(reference.open_gate(reference.dual_heads(inputs, options)[2], row)[0])
        program.combine(inputs, options)
        program.settle(index)
        states.append(program.x.clone())
    return Trace(torch.stack(states), torch.stack(estimates), torch.stack(gates) if gates else None)


def mean_gates(model: Denoiser, run: Callable[..., Trace], device: torch.device) -> list[float]:
    """The learned gate at each step, averaged over the pixels of some runs from a fixed seed."""
    if model.shape is None:
        raise ValueError("gate='mean' needs the model's shape; or give x̂'s weight at each step")
    generators = image_generators(0, range(MEAN_GATE_SAMPLES), device)
    x_T = fill_normal(torch.empty(MEAN_GATE_SAMPLES, *model.shape, device=device), generators)
    gates = run(x_T, generator=generators).gates
    assert gates is not None
    return gates.flatten(1).mean(1).tolist()
