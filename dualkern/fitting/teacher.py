"""Many-step solves of some noises, which a table learns to follow."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..coefficients import SIGNAL, SPREAD
from ..sampling import Sampler, Trace
from ..sampling.conditioning import Conditioning, rows_of
from ..schedule import Schedule


@dataclass(frozen=True)
class Cases:
    """Noises, each with its row of conditioning."""

    x_T: Tensor
    cond: Conditioning
    uncond: Conditioning | None
    guidance: float
    batch_size: int

    def __getitem__(self, part: slice) -> "Cases":
        count = len(self.x_T)
        rows = torch.arange(count, device="cpu")[part]
        branches = (
            rows_of(self.cond, rows, count),
            self.uncond and rows_of(self.uncond, rows, count),
        )
        return Cases(self.x_T[part], *branches, self.guidance, self.batch_size)

    def traces(self, sampler: Sampler, x: Tensor | None = None) -> Iterator[Trace]:
        """A batch at a time, from the noises or from other states."""
        for start in range(0, len(self.x_T), self.batch_size):
            part = slice(start, start + self.batch_size)
            cases = self[part]
            begin = cases.x_T if x is None else x[part]
            yield sampler.trace(begin, cases.cond, cases.uncond, self.guidance)

    def states(self, sampler: Sampler) -> Tensor:
        return torch.cat([trace.states for trace in self.traces(sampler)], 1)


@dataclass(frozen=True)
class Teacher:
    cases: Cases
    schedule: Schedule
    timesteps: list[int]
    states: Tensor

    def __getitem__(self, part: slice) -> "Teacher":
        return Teacher(self.cases[part], self.schedule, self.timesteps, self.states[:, part])

    def at(self, t: int) -> Tensor:
        """Between two of its own timesteps, x/√ᾱ moves in a line with √((1−ᾱ)/ᾱ), as in DDIM."""
        known = [*self.timesteps, -1]
        if t in known:
            return self.states[known.index(t)]
        before = sum(step > t for step in known) - 1
        levels = self.schedule.levels[[known[before] + 1, t + 1, known[before + 1] + 1]]
        signal, ratio = levels[:, SIGNAL], levels[:, SPREAD] / levels[:, SIGNAL]
        done = (ratio[0] - ratio[1]) / (ratio[0] - ratio[2])
        early, late = (1 - done) * signal[1] / signal[0], done * signal[1] / signal[2]
        return float(early) * self.states[before] + float(late) * self.states[before + 1]
