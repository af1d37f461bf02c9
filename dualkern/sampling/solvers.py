"""A solver turns the DDIM rows of a trajectory into its own. One kernel applies any row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..coefficients import COLUMNS, Row, step_row
from ..schedule import Schedule


class Solver(NamedTuple):
    eta: float | None  # None leaves it to the caller
    adjust: Callable[[Row], Row]


def large_variance(rows: Row) -> Row:
    """σ² = 1 − ᾱ/ᾱ_prev. The last step still adds no noise."""
    sigma = (1 - (rows.signal[:-1] / rows.signal[1:]) ** 2).sqrt()
    return rows._replace(noise=torch.cat([sigma, rows.noise[-1:]]))


def second_order(rows: Row) -> Row:
    """DPM-Solver++ 2M: the estimate is extrapolated in log SNR, except at the two ends."""
    strides = (rows.signal / rows.spread).log().diff()
    lead = torch.zeros_like(rows.signal)
    lead[1:-1] = strides[1:] / (2 * strides[:-1])
    lead *= rows.raw + rows.clipped
    return rows._replace(clipped=rows.clipped + lead, history=-lead)


SOLVERS = {
    "ddim": Solver(None, lambda rows: rows),
    "ddpm": Solver(1.0, lambda rows: rows),
    "ddpm-large": Solver(1.0, large_variance),
    "dpmpp-2m": Solver(0.0, second_order),
}


def solver_table(
    name: str, schedule: Schedule, timesteps: Sequence[int], prediction: str, eta: float, keep: bool
) -> Tensor:
    """One float64 row for each timestep; the last ends at the clean image."""
    if name not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(SOLVERS)}; got {name!r}")
    solver = SOLVERS[name]
    if solver.eta is not None:
        if eta not in (0, solver.eta):
            raise ValueError(f"eta is {solver.eta:g} for {name}; use ddim to set it to {eta}")
        eta = solver.eta
    t = torch.tensor([*timesteps, -1], device="cpu")
    rows = step_row(schedule.levels, t[:-1], t[1:], eta, COLUMNS[prediction], keep)
    return torch.stack(solver.adjust(rows), 1)
