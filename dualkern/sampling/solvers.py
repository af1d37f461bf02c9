"""A solver turns the DDIM rows of a trajectory into its own. One kernel applies any row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..coefficients import COLUMNS, ESTIMATES, REACH, Row, step_row
from ..models.tables import Table
from ..schedule import Schedule


def no_weights(rows: Row) -> Tensor:
    """[i, k, e] weighs, in step i, the clipped estimate e (m, x̂ or linear) of step i − k."""
    return rows.signal.new_zeros(len(rows.signal), REACH, ESTIMATES)


class Solver(NamedTuple):
    eta: float | None  # None leaves it to the caller
    adjust: Callable[[Row], Row] = lambda rows: rows
    weights: Callable[[Row], Tensor] = no_weights  # added to the rows' own


def large_variance(rows: Row) -> Row:
    """σ² = 1 − ᾱ/ᾱ_prev. The last step still adds no noise.

    This is Song et al.'s σ̂. It exceeds what a long step can hold, so few steps end in noise.
    """
    sigma = (1 - (rows.signal[:-1] / rows.signal[1:]) ** 2).sqrt()
    return rows._replace(noise=torch.cat([sigma, rows.noise[-1:]]))


def second_order(rows: Row) -> Tensor:
    """DPM-Solver++ 2M: the estimate is extrapolated in log SNR, except at the two ends."""
    strides, weights = _strides(rows), no_weights(rows)
    lead = (rows.raw + rows.clipped)[1:-1] * strides[1:] / (2 * strides[:-1])
    weights[1:-1, 0, 0], weights[1:-1, 1, 0] = lead, -lead
    return weights


def predictor_corrector(rows: Row) -> Tensor:
    """UniPC of order 2, with B(h) = eʰ − 1: a step first corrects the one before it."""
    strides, weights = _strides(rows), second_order(rows)
    h, back = strides[1:], -strides[:-1] / strides[1:]
    fall = (-h).expm1()
    first = -1 / h - 1 / fall
    second = -2 * first / h - 1 / fall
    on_older = (first - second) / (1 - back)

    # What the correction adds for the rise of m over the step corrected, and over the one before.
    newer = torch.cat([torch.full_like(strides[:1], 0.5), first - on_older])
    older = torch.cat([torch.zeros_like(strides[:1]), (0.5 - on_older) / back])
    carried = rows.image[1:] * (rows.raw + rows.clipped)[:-1]
    weights[1:, :3, 0] += carried[:, None] * torch.stack([newer, older - newer, -older], 1)
    return weights


def _strides(rows: Row) -> Tensor:
    return (rows.signal / rows.spread).log().diff()


SOLVERS = {
    "ddim": Solver(None),
    "ddpm": Solver(1.0),
    "ddpm-large": Solver(1.0, adjust=large_variance),
    "dpmpp-2m": Solver(0.0, weights=second_order),
    "unipc": Solver(0.0, weights=predictor_corrector),
}


def solver_table(
    name: str, schedule: Schedule, timesteps: Sequence[int], prediction: str, eta: float, keep: bool
) -> Tensor:
    """One float64 row for each timestep; the last ends at the clean image."""
    if name not in SOLVERS:
        raise ValueError(f"solver must be one of tuned, {', '.join(SOLVERS)}; got {name!r}")
    solver = SOLVERS[name]
    if solver.eta is not None:
        if eta not in (0, solver.eta):
            raise ValueError(f"eta is {solver.eta:g} for {name}; use ddim to set it to {eta}")
        eta = solver.eta
    rows = _ddim_rows(schedule, timesteps, prediction, eta, keep)
    return _with_shares(solver.adjust(rows), solver.weights(rows))


def tuned_table(table: Table, schedule: Schedule, prediction: str) -> Tensor:
    rows = _ddim_rows(schedule, table.timesteps, prediction, 0.0, False)
    return _with_shares(rows._replace(image=table.image, clipped=rows.raw), table.weights)


def _ddim_rows(
    schedule: Schedule, timesteps: Sequence[int], prediction: str, eta: float, keep: bool
) -> Row:
    t = torch.tensor([*timesteps, -1], device="cpu")
    return step_row(schedule.levels, t[:-1], t[1:], eta, COLUMNS[prediction], keep)


def _with_shares(rows: Row, weights: Tensor) -> Tensor:
    """Weights look back; a row's shares look ahead, since its estimates are seen only once."""
    padded = torch.cat([weights, weights.new_zeros(REACH, REACH, ESTIMATES)])
    shares = [padded[ahead : ahead + len(weights), ahead] for ahead in range(REACH)]
    return torch.cat([torch.stack(rows, 1), *shares], 1)
