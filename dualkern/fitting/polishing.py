"""Fits all of a table's steps at once, to the teacher's last image alone.

These are Gauss-Newton rounds on finite differences, so no gradient meets the network. The early
steps become free to leave the teacher's path, wherever that serves the end.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..coefficients import SPREAD
from ..models import Denoiser
from .bands import nearest_combination
from .draft import Draft, Step, columns, combined, directions, follow
from .tables import finished
from .teacher import Teacher

NUDGE = 0.03  # of a timestep, or of the noise in a state


class Move(NamedTuple):
    step: int
    timestep: int
    weights: Tensor | float


def polish(model: Denoiser, teacher: Teacher, draft: Draft) -> Draft:
    """One round. It returns the draft itself if it finds none better."""
    steps = follow(model, teacher.cases, draft)
    moves = list(_moves(model, draft, steps))
    ends = []
    for move in moves:
        nudged = _moved(draft, [move], [1.0])
        known = steps[: move.step + (not move.timestep)]
        run = follow(model, teacher.cases, nudged, known)
        ends.append(combined(nudged.weights[-1], columns(run)))
    # The unmoved end is a sum of the last step's columns, so each end's weight is its move's.
    x, *estimates = columns(steps)
    found = nearest_combination(x, estimates + ends, teacher.at(-1), 0.0, model.channel_dim, 1.0)
    _, to_beat = finished(model, teacher, draft, steps)
    for share in (1.0, 0.3):
        tried = _moved(draft, moves, (share * found[1 + len(estimates) :]).tolist())
        if _is_usable(model, tried):
            tried, distance = finished(model, teacher, tried, follow(model, teacher.cases, tried))
            if distance < to_beat:
                return tried
    return draft


def _moves(model: Denoiser, draft: Draft, steps: list[Step]) -> Iterator[Move]:
    """The last timestep stays, since a higher one would add grain."""
    for index, (t, t_prev) in enumerate(pairwise(draft.timesteps)):
        images = columns(steps[: index + 1])
        newest = images[: 2 + len(steps[0].estimates)]
        size = NUDGE * float(model.schedule.levels[t_prev + 1, SPREAD])
        for row in F.pad(directions(newest), (0, len(images) - len(newest))):
            yield Move(index, 0, size * row)
        if lower := min(round(NUDGE * t), t - t_prev - 1):
            yield Move(index, -lower, 0.0)


def _moved(draft: Draft, moves: list[Move], amounts: list[float]) -> Draft:
    timesteps, weights = list(draft.timesteps), list(draft.weights)
    for move, amount in zip(moves, amounts, strict=True):
        timesteps[move.step] += round(amount * move.timestep)
        weights[move.step] = weights[move.step] + amount * move.weights
    return Draft(timesteps, weights)


def _is_usable(model: Denoiser, draft: Draft) -> bool:
    beyond = model.schedule.last_timestep(model.prediction) + 1
    return all(t > t_prev for t, t_prev in pairwise([beyond, *draft.timesteps]))
