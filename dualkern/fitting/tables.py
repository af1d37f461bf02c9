"""Fits a table a step at a time, and searches for its timesteps. No gradient meets the network."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..coefficients import ESTIMATES, REACH, SPREAD
from ..models import Denoiser
from ..sampling import Sampler
from .bands import distance, nearest_combination
from .teacher import Teacher

# A last step from more noise than this, beside a signal of 1, comes nearer to the teacher by
# passing some of that noise on as texture, which shows as grain in flat areas.
MOST_NOISE_LAST = 0.5


class Fit(NamedTuple):
    timesteps: list[int]
    image: Tensor
    weights: Tensor
    distance: float  # to the teacher, on the noises that it was fitted to


def fit_table(model: Denoiser, teacher: Teacher, timesteps: list[int], detail: float = 1.0) -> Fit:
    """Each step starts where the fitted steps before it ended, so it makes up for their errors."""
    x, spread = teacher.cases.x_T, model.schedule.levels[:, SPREAD]
    image = torch.zeros(len(timesteps), dtype=torch.float64)
    weights = image.new_zeros(len(timesteps), REACH, ESTIMATES)
    recent: list[Tensor] = []

    def clipped(x: Tensor) -> Tensor:
        return x.clamp(-model.clip, model.clip) if model.clip else x

    for step, (t, t_prev) in enumerate(zip(timesteps, [*timesteps[1:], -1], strict=True)):
        one_step = Sampler(model, solver="ddim", timesteps=[t], compile=False)
        estimates = torch.cat([run.estimates[0] for run in teacher.cases.traces(one_step, x)], 1)
        recent = [clipped(estimates), *recent][:REACH]
        columns = [estimate for kinds in recent for estimate in kinds]
        found = nearest_combination(
            *(x, columns, teacher.at(t_prev), float(spread[t_prev + 1] / spread[t + 1])),
            *(model.channel_dim, detail if t_prev < 0 else 1.0),
        )
        image[step] = found[0]
        weights[step, : len(recent), : len(estimates)] = found[1:].view(len(recent), -1)
        x = torch.stack([w * y for w, y in zip(found.tolist(), [x, *columns], strict=True)]).sum(0)
    return Fit(
        timesteps, image, weights, distance(clipped(x), teacher.at(-1), model.channel_dim, detail)
    )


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
            found = np.inf if grainy else fit_table(model, teacher, timesteps).distance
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
