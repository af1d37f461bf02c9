"""A CPU's counterpart of a CUDA graph: kernel calls recorded once, on buffers that are reused.

A tape holds addresses, not values, so it reads the weights as they are when it is replayed.
"""

import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...backends.layers import new_tensor
from .engines import CpuEngine


class Tape(CpuEngine):
    """`buffers` gains what it lacks. Tapes that take turns may share it."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self._buffers, self._free = buffers, buffers.copy()
        self._steps: list[Callable[[], object]] = []

    def new(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """The memory is free again once the tensor has gone: views of it do not count."""
        size = math.prod(shape)
        fitting = [i for i, buffer in enumerate(self._free) if size <= len(buffer) <= 4 * size]
        if fitting:
            buffer = self._free.pop(min(fitting, key=lambda i: len(self._free[i])))
        else:
            buffer = new_tensor((size,), like, planar=True)
            self._buffers.append(buffer)
        made = buffer[:size].view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        weakref.finalize(made, self._free.append, buffer)
        return made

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
