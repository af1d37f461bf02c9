"""Fits a table a step at a time, and searches for its timesteps. No gradient meets the network."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ..coefficients import SPREAD
from ..models import Denoiser
from .bands import distance, nearest_combination
from .draft import Draft, Step, clipped, columns, combined, step_at
from .teacher import Teacher

# A last step from more noise than this, beside a signal of 1, comes nearer to the teacher by
# passing some of that noise on as texture, which shows as grain in flat areas.
MOST_NOISE_LAST = 0.5


def fit_table(model: Denoiser, teacher: Teacher, timesteps: list[int]) -> tuple[Draft, float]:
    """Each step starts where the fitted steps before it ended, so it makes up for their errors."""
    spread, weights = model.schedule.levels[:, SPREAD], []
    steps = [step_at(model, teacher.cases, teacher.cases.x_T, timesteps[0])]
    for t, t_prev in pairwise(timesteps):
        x, *estimates = columns(steps)
        carried = float(spread[t_prev + 1] / spread[t + 1])
        weights.append(
            nearest_combination(x, estimates, teacher.at(t_prev), carried, model.channel_dim, 1.0)
        )
        steps.append(step_at(model, teacher.cases, combined(weights[-1], columns(steps)), t_prev))
    return finished(model, teacher, Draft(timesteps, weights), steps)


def finished(
    model: Denoiser, teacher: Teacher, draft: Draft, steps: list[Step], detail: float = 1.0
) -> tuple[Draft, float]:
    """The draft with the best last step for this run of it, and its distance to the teacher."""
    (x, *estimates), wanted = columns(steps), teacher.at(-1)
    last = nearest_combination(x, estimates, wanted, 0.0, model.channel_dim, detail)
    end = clipped(model, combined(last, columns(steps)))
    return draft.ending_in(last), distance(end, wanted, model.channel_dim, detail)


def search_timesteps(
    model: Denoiser, teacher: Teacher, steps: int, trials: int, tried: Callable[[], object]
) -> list[int]:
    """Moves the last timestep, then the first, then the middle, each while the fit improves."""
    start = model.schedule.timesteps(steps, "tapered")
    # Places are counted in the teacher's steps, which makes a move mean the same in any schedule.
    known = [0, *teacher.timesteps[::-1]]
    places = np.linspace(0, 1, len(known))
    last, first = np.interp([start[-1], start[0]], known, places)
    height = np.linspace(1, 0, steps)  # 1 at the first step
    best = np.interp(start, known, places)
    moves = [0.25 * last * (1 - height), -0.05 * first * height, -0.1 * height * (1 - height)]
    quiet = model.schedule.alphas_cumprod >= 1 / (1 + MOST_NOISE_LAST**2)
    highest_last = max(start[-1], int(quiet.sum()) - 1)
    distances: dict[tuple[int, ...], float] = {}

    def timesteps_at(place: np.ndarray) -> list[int]:
        return np.interp(place, places, known).round().astype(int).tolist()

    def score(place: np.ndarray) -> float:
        timesteps = timesteps_at(place)
        if tuple(timesteps) not in distances:
            if len(distances) >= trials or (np.diff(timesteps) >= 0).any():
                return np.inf
            grainy = timesteps[-1] > highest_last
            found = np.inf if grainy else fit_table(model, teacher, timesteps)[1]
            distances[tuple(timesteps)] = found
            tried()
        return distances[tuple(timesteps)]

    for move in moves if trials > 1 else ():
        began = best
        for stride in (move, -move):
            while score(best) > score(best + stride):
                best, stride = best + stride, 2 * stride
            if best is not began:
                break
    return timesteps_at(best)
