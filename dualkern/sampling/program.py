"""One step on static buffers: the region that a CUDA graph captures.

Everything that changes between steps or calls is copied into a buffer first, so the same step
can be replayed along any trajectory, in memory that does not depend on its length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for, reference, requested
from ..backends.call import Call, Inputs, Options
from ..bound import noise_scale
from ..coefficients import ESTIMATES, REACH, Row
from ..models import Denoiser
from ..ops import Heads
from ..ops.checks import HeadTensors, Image, unpack
from .conditioning import Conditioning
from .noise import Generators, fill_normal
from .plans import Plan

_SHARES = len(Row._fields)  # where they begin in a row


class Program:
    def __init__(
        self,
        model: Denoiser,
        network: Callable[..., Tensor | Heads],
        plan: Plan,
        x_T: Tensor,
        cond: Conditioning,
        uncond: Conditioning | None,
    ) -> None:
        self.model, self.network = model, network
        like = x_T.to(reference.working_dtype(x_T))
        self.x, self.x_next = torch.zeros_like(like), torch.zeros_like(like)
        self.image = Image(self.x, "x_T", model.channel_dim)
        self.backend = backend_for(self.x, requested.get())
        self.options = Options(
            *(0, -1, 0, 0, model.prediction == "dual", self.image.channel_dim),
            *(0.0, plan.clip, plan.keep),
        )

        rows = Row(*plan.table.T[:_SHARES])
        self.adds_noise = (rows.noise != 0).tolist()
        self.noise = like.new_zeros(like.shape) if any(self.adds_noise) else None
        shares = plan.table[:, _SHARES:].view(-1, REACH, ESTIMATES)
        self.pending = [
            torch.zeros_like(like) if shares[:, ahead:].any() else None for ahead in range(1, REACH)
        ]
        self.table = (plan.table[:, None] if uncond is None else _guided_table(plan.table)).to(like)
        self.logits = None if plan.gates is None else like.new_tensor(plan.gates).logit()
        self.logit = like.new_zeros(())
        self.timesteps = torch.tensor(plan.timesteps, device=like.device)
        self.rows, self.t = self.table[0].clone(), self.timesteps[0].repeat(len(like))
        self.levels = model.schedule.levels_on(like.device) if plan.learned_variance else None
        self.destinations = torch.tensor([*plan.timesteps[1:], -1], device=like.device)
        self.t_prev = self.destinations[0].clone()

        self.branches = [_buffers(c, like.device) for c in (cond, uncond) if c is not None]
        self.estimates = [torch.zeros_like(like) for _ in self.branches if uncond is not None]
        self.guidance = like.new_ones(())
        self.graph: torch.cuda.CUDAGraph | None = None

    def begin(
        self, x_T: Tensor, cond: Conditioning, uncond: Conditioning | None, guidance: float
    ) -> None:
        self.x.copy_(x_T)
        for sums in self.pending:
            if sums is not None:
                sums.zero_()
        self.guidance.fill_(guidance)
        for buffers, given in zip(self.branches, (cond, uncond or {}), strict=False):
            for name, value in given.items():
                if isinstance(value, Tensor):
                    buffers[name].copy_(value)

    def advance(self, index: int, generators: Generators) -> None:
        self.load(index, generators)
        if self.graph is None:
            self.step()
        else:
            self.graph.replay()
        self.settle(index)

    def settle(self, index: int) -> None:
        """A fitted table's last sum may leave the range that the other solvers end in."""
        if self.options.clip and index == len(self.timesteps) - 1:
            self.x.clamp_(-self.options.clip, self.options.clip)

    def load(self, index: int, generators: Generators) -> None:
        self.rows.copy_(self.table[index])
        self.t.copy_(self.timesteps[index])
        if self.levels is not None:
            self.t_prev.copy_(self.destinations[index])
        if self.logits is not None:
            self.logit.copy_(self.logits[index])
        if self.noise is not None and self.adds_noise[index]:
            fill_normal(self.noise, generators)

    def step(self) -> None:
        self.combine(*self.predict())

    def predict(self) -> tuple[Inputs, Options]:
        inputs = self._call_network(self.branches[0])
        if not self.estimates:
            return inputs, self.options
        conditional, unconditional = self.estimates
        self._estimate(inputs, conditional)
        self._estimate(self._call_network(self.branches[1]), unconditional)
        # Guidance moves the mean. A learned variance is the conditional branch's.
        guided = (unconditional.lerp_(conditional, self.guidance), None, None)
        return self._inputs(guided, inputs.step_noise), self.options._replace(dual=False)

    def combine(self, inputs: Inputs, options: Options) -> None:
        self._launch(Call(inputs, options, [self.x_next], row=self.rows[0], pending=self.pending))
        # Not written in place: a network may return a view of its input.
        self.x.copy_(self.x_next)

    def _call_network(self, branch: Conditioning) -> Inputs:
        out, variance = self.model.split(self.network(self.x, self.t, **branch), self.x)
        noise = self.noise
        if noise is not None and variance is not None and self.levels is not None:
            noise = noise * noise_scale(variance, self.t, self.t_prev, self.levels)
        inputs = self._inputs(self.image.heads(unpack(out), self.options.dual), noise)
        if self.logits is None:
            return inputs
        x0, eps, gate = reference.dual_heads(inputs, self.options)
        return self._inputs((x0, eps, self.logit.expand_as(gate)), noise)

    def _estimate(self, inputs: Inputs, estimate: Tensor) -> None:
        unclipped = self.options._replace(clip=0.0, keep=False)
        quiet = inputs._replace(step_noise=None)
        self._launch(Call(quiet, unclipped, [estimate], row=self.rows[1]))

    def _inputs(self, heads: HeadTensors, noise: Tensor | None) -> Inputs:
        # The row stands in for timesteps and a schedule, so `levels` is never read.
        return Inputs(
            *heads, self.x, None, noise, None, None, None, None, None, None, levels=self.rows
        )

    def _launch(self, call: Call) -> None:
        self.backend(call)(call)


def _guided_table(table: Tensor) -> Tensor:
    """Two rows a step: one that combines a ready estimate of x0, and one that only estimates."""
    rows, shares = Row(*table.T[:_SHARES]), table.T[_SHARES:]
    zero, one = torch.zeros_like(rows.signal), torch.ones_like(rows.signal)
    combine = *rows._replace(from_image=zero, from_head=one), *shares
    estimate = *rows._replace(image=zero, raw=zero, clipped=one, noise=zero), *0 * shares
    return torch.stack([torch.stack(combine, 1), torch.stack(estimate, 1)], 1)


def _buffers(cond: Conditioning, device: torch.device) -> dict[str, Any]:
    return {
        name: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for name, value in cond.items()
    }
