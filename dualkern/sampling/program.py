"""One step on static buffers: the region that a CUDA graph captures.

Everything that changes between steps or calls is copied into a buffer first, so the same step
can be replayed along any trajectory, in memory that does not depend on its length.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import backend_for, requested
from ..backends.call import Call, Inputs, Options
from ..coefficients import Row
from ..models import Denoiser
from ..ops import Heads
from ..ops.checks import HeadTensors, Image, unpack

Conditioning = Mapping[str, Any]


class Settings(NamedTuple):
    table: Tensor
    timesteps: list[int]
    clip: float
    keep: bool


class Program:
    def __init__(
        self,
        model: Denoiser,
        network: Callable[..., Tensor | Heads],
        settings: Settings,
        like: Tensor,
        cond: Conditioning,
        uncond: Conditioning | None,
    ) -> None:
        self.model, self.network = model, network
        self.x, self.x_next = torch.zeros_like(like), torch.zeros_like(like)
        self.image = Image(self.x, "x_T", model.channel_dim)
        self.backend = backend_for(self.x, requested.get())
        self.options = Options(
            *(0, -1, 0, 0, model.prediction == "dual", self.image.channel_dim),
            *(0.0, settings.clip, settings.keep),
        )

        rows = Row(*settings.table.unbind(1))
        self.adds_noise = (rows.noise != 0).tolist()
        self.noise = like.new_zeros(like.shape) if any(self.adds_noise) else None
        self.history = torch.zeros_like(like) if rows.history.any() else None
        self.table = (_guided_table(rows) if uncond is not None else settings.table[:, None]).to(
            like
        )
        self.timesteps = torch.tensor(settings.timesteps, device=like.device)
        self.rows, self.t = self.table[0].clone(), self.timesteps[0].repeat(len(like))

        self.branches = [_buffers(c, like.device) for c in (cond, uncond) if c is not None]
        self.estimates = [torch.zeros_like(like) for _ in self.branches if uncond is not None]
        self.guidance = like.new_ones(())
        self.graph: torch.cuda.CUDAGraph | None = None

    def begin(
        self, x_T: Tensor, cond: Conditioning, uncond: Conditioning | None, guidance: float
    ) -> None:
        self.x.copy_(x_T)
        self.guidance.fill_(guidance)
        for buffers, given in zip(self.branches, (cond, uncond or {}), strict=False):
            for name, value in given.items():
                if isinstance(value, Tensor):
                    buffers[name].copy_(value)

    def advance(self, index: int) -> None:
        self.rows.copy_(self.table[index])
        self.t.copy_(self.timesteps[index])
        if self.graph is None:
            self.step()
        else:
            self.graph.replay()

    def step(self) -> None:
        if self.estimates:
            for branch, estimate in zip(self.branches, self.estimates, strict=True):
                unclipped = self.options._replace(clip=0.0, keep=False)
                self._apply(self.rows[1], self._predict(branch), unclipped, estimate)
            conditional, unconditional = self.estimates
            heads: HeadTensors = unconditional.lerp_(conditional, self.guidance), None, None
            options = self.options._replace(dual=False)
        else:
            heads, options = self._predict(self.branches[0]), self.options
        self._apply(self.rows[0], heads, options, self.x_next, self.noise, self.history)
        # Not written in place: a network may return a view of its input.
        self.x.copy_(self.x_next)

    def _predict(self, branch: Conditioning) -> HeadTensors:
        out = self.network(self.x, self.t, **branch)
        return self.image.heads(unpack(out), self.options.dual)

    def _apply(
        self,
        row: Tensor,
        heads: HeadTensors,
        options: Options,
        result: Tensor,
        noise: Tensor | None = None,
        history: Tensor | None = None,
    ) -> None:
        # The row stands in for timesteps and a schedule, so `levels` is never read.
        inputs = Inputs(*heads, self.x, None, noise, None, None, None, None, None, None, levels=row)
        call = Call(inputs, options, [result], row=row, history=history)
        self.backend(call)(call)


def _guided_table(rows: Row) -> Tensor:
    """Two rows a step: one that combines a ready estimate of x0, and one that only estimates."""
    zero, one = torch.zeros_like(rows.signal), torch.ones_like(rows.signal)
    combine = rows._replace(from_image=zero, from_head=one)
    estimate = rows._replace(image=zero, raw=zero, clipped=one, noise=zero, history=zero)
    return torch.stack([torch.stack(combine, 1), torch.stack(estimate, 1)], 1)


def _buffers(cond: Conditioning, device: torch.device) -> dict[str, Any]:
    return {
        name: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for name, value in cond.items()
    }
