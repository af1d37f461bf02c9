"""A CPU's counterpart of a CUDA graph: kernel calls recorded once, on buffers that are reused.

A tape serves one trajectory, so what it derives from the weights cannot go stale.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...backends.layers import new_tensor
from .engines import CpuEngine

_LINE, _SMALLEST = 16, 4096  # floats
_MAPS_HELD = 6


class Tape(CpuEngine):
    """`buffers` gains what it lacks. Tapes that take turns may share it."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self._buffers = buffers
        self._taken: list[set[tuple[int, int]]] = [set() for _ in buffers]
        self._steps: list[Callable[[], object]] = []

    def new(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """The memory is free again once the tensor has gone: views of it do not count."""
        size = math.prod(shape)
        padded = -(-size // _LINE) * _LINE
        if (gap := next(self._gaps(padded), None)) is None:
            gap = len(self._buffers), 0
            # The first large map foretells the rest, and one buffer for them all wastes least.
            room = padded * (_MAPS_HELD if sum(map(len, self._buffers)) < padded else 1)
            self._buffers.append(new_tensor((max(room, _SMALLEST),), like, planar=True))
            self._taken.append(set())
        index, start = gap
        self._taken[index].add(span := (start, start + padded))
        memory = self._buffers[index][start : start + size]
        made = memory.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        weakref.finalize(made, self._taken[index].remove, span)
        return made

    def _gaps(self, size: int) -> Iterator[tuple[int, int]]:
        for index, (buffer, taken) in enumerate(zip(self._buffers, self._taken, strict=True)):
            free_from = 0
            for start, end in [*sorted(taken), (buffer.numel(), 0)]:
                if start - free_from >= size:
                    yield index, free_from
                free_from = end

    def run(self, step: Callable[[], object]) -> None:
        self._steps.append(step)
        step()

    def apply(self, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
        result = function(*images)
        out = self.new(result.shape, result).copy_(result)
        target, *sources = map(torch.detach, (out, *images))
        self._steps.append(lambda: target.copy_(function(*sources)))
        return out

    def replay(self) -> None:
        for step in self._steps:
            step()
