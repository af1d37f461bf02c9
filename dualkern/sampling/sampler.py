import copy
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, Self

import torch
from torch import Tensor

from ..backends import reference, requested
from ..models import Denoiser
from ..ops.checks import Image, number
from ..schedule import check_count
from . import capture
from .conditioning import Conditioning, checked_branches, describe, rows_of
from .network import Network
from .noise import Generators, fill_normal, image_generators
from .plans import Gate, Plan, Request, make_plan
from .program import Program
from .traces import Trace, mean_gates, trace


class Sampler:
    """Draws samples from a model. On CUDA it replays a CUDA graph.

    Without a `solver` it runs the model's table for this many steps, if there is one that was
    fitted under the other settings, and otherwise a closed-form solver.

    `timesteps`, a falling list, replaces `steps` and `spacing`. `after_step(x, t)` sees the state
    at each timestep reached, −1 at the end, and may return another. `device` moves the model.
    `dtype` is the network's precision: the state stays float32. With `fuse`, diffusers' blocks run
    on our kernels during a call; the model itself is left as it was. `gate` replaces a dual
    model's own: "x", "eps", "mean", "switch:T", or x̂'s weight at each step.
    """

    _plan: Plan

    def __init__(
        self,
        model: Denoiser,
        steps: int = 10,
        solver: str | None = None,
        spacing: str | None = None,
        eta: float = 0.0,
        clip: float | Literal["model"] | None = "model",
        *,
        clip_mode: str = "rederive",
        timesteps: Sequence[int] | Tensor | None = None,
        after_step: Callable[[Tensor, int], Tensor | None] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        compile: bool = False,
        graph: bool | Literal["auto"] = "auto",
        fuse: bool = True,
        gate: Gate = "learned",
    ) -> None:
        if not isinstance(model, Denoiser):
            raise TypeError(f"model must be a dualkern.Denoiser; got {type(model).__name__}")
        if graph not in ("auto", True, False):
            raise ValueError(f"graph must be 'auto', True or False; got {graph!r}")
        self.model, self.after_step, self._graph = model, after_step, graph
        self._device = torch.empty(0, device=device).device
        self._network_options = dtype, compile, fuse
        bound = model.clip if clip == "model" else clip
        request = Request(steps, solver, spacing, eta, bound, clip_mode, timesteps, gate)
        if solver == "tuned" and steps in model.tables:
            request = request._replace(guidance=model.tables[steps].guidance)
        self._adopt(request)
        if device is not None:
            model.to(device)
        if gate == "mean":
            self._plan = self._plan._replace(gates=mean_gates(model, self.trace, self.device))

    def _adopt(self, request: Request) -> None:
        self._request, self._plan = request, make_plan(self.model, request)
        self.timesteps = self._plan.timesteps
        self.options = {  # what decides the samples, for a job to record
            **self._plan.options,
            "dtype": str(self._network_options[0] or torch.float32).removeprefix("torch."),
            "after_step": self.after_step is not None,
        }
        self._network = Network(
            self.model, self.timesteps, *self._network_options, self._plan.adapter
        )
        self._cached: tuple[Hashable, Program] | None = None
        self._sibling: Self | None = None

    def for_guidance(self, guidance: float) -> Self:
        """The sampler that serves calls at this scale. A table holds only for its own."""
        request = self._request._replace(guidance=number(guidance, "guidance"))
        if request.guidance == self._request.guidance or not self.model.tables:
            return self
        options = make_plan(self.model, request).options
        if options == self._plan.options:
            return self
        if self._sibling is None or options != self._sibling._plan.options:
            self._sibling = copy.copy(self)
            self._sibling._adopt(request)
        return self._sibling

    @property
    def device(self) -> torch.device:
        weight = self.model.first_weight()
        return self._device if weight is None else weight.device

    def __call__(
        self,
        x_T: Tensor,
        cond: Conditioning | None = None,
        uncond: Conditioning | None = None,
        guidance: float = 1.0,
        generator: Generators = None,
    ) -> Tensor:
        """Denoise x_T. `generator` is one generator, or a list with one for each image."""
        cond, uncond = self._checked(x_T, cond, uncond, guidance, generator)
        solve = self.for_guidance(guidance)._solve
        return solve(x_T, cond, uncond, guidance, generator, len(x_T), job=object())

    def trace(
        self,
        x_T: Tensor,
        cond: Conditioning | None = None,
        uncond: Conditioning | None = None,
        guidance: float = 1.0,
        generator: Generators = None,
    ) -> Trace:
        """Every state, estimate and gate of a run. It uses no graph, and skips `after_step`."""
        branches = self._checked(x_T, cond, uncond, guidance, generator)
        sampler = self.for_guidance(guidance)
        with sampler._network.running(x_T):
            program = Program(self.model, sampler._network, sampler._plan, x_T, *branches)
            program.begin(x_T, *branches, guidance)
            return trace(program, generator)

    def _checked(
        self,
        x_T: Tensor,
        cond: Conditioning | None,
        uncond: Conditioning | None,
        guidance: float,
        generator: Generators,
    ) -> tuple[Conditioning, Conditioning | None]:
        Image(x_T, "x_T", self.model.channel_dim)
        if self.model.first_weight() is not None and x_T.device != self.device:
            raise ValueError(f"x_T must be on the model's device, {self.device}; got {x_T.device}")
        if isinstance(generator, Sequence) and len(generator) != len(x_T):
            raise ValueError(f"generator must list {len(x_T)} generators; got {len(generator)}")
        return checked_branches(self.model, len(x_T), cond, uncond, guidance)

    def sample(
        self,
        num: int,
        seed: int = 0,
        batch_size: int = 32,
        cond: Conditioning | None = None,
        uncond: Conditioning | None = None,
        guidance: float = 1.0,
    ) -> Tensor:
        """`num` new samples. Sample i depends on the seed and i, not on the batch size.

        Tensors in `cond` and `uncond` have a row for each sample, or one for all.
        """
        return torch.cat(list(self.batches(num, seed, batch_size, cond, uncond, guidance)))

    def batches(
        self,
        num: int,
        seed: int = 0,
        batch_size: int = 32,
        cond: Conditioning | None = None,
        uncond: Conditioning | None = None,
        guidance: float = 1.0,
    ) -> Iterator[Tensor]:
        """The samples of `sample`, a batch at a time."""
        batch = self.batch_maker(num, seed, batch_size, cond, uncond, guidance)
        return map(batch, range(0, num, batch_size))

    def batch_maker(
        self,
        num: int,
        seed: int,
        batch_size: int,
        cond: Conditioning | None,
        uncond: Conditioning | None,
        guidance: float,
    ) -> Callable[[int], Tensor]:
        """A function that draws any one of `batches`, given the index of its first sample."""
        check_count(num, "num")
        check_count(batch_size, "batch_size")
        check_count(seed, "seed", least=0)
        if self.model.shape is None:
            raise ValueError("the model has no shape: pass shape= to Denoiser, or call with an x_T")
        cond, uncond = checked_branches(self.model, num, cond, uncond, guidance)
        device, weight = self.device, self.model.first_weight()
        dtype = torch.float32 if weight is None else reference.working_dtype(weight)
        # A short last batch is padded where another size would be compiled or captured anew.
        pads = self._network.compile or self._captures(device)
        shape, job, solve = self.model.shape, object(), self.for_guidance(guidance)._solve

        def batch(start: int) -> Tensor:
            indices = range(start, min(start + batch_size, num))
            size = min(batch_size, num) if pads else len(indices)
            generators = image_generators(seed, indices, device)
            x_T = fill_normal(torch.zeros(size, *shape, dtype=dtype, device=device), generators)
            rows = torch.arange(start, start + size, device="cpu").clamp(max=num - 1)
            branches = rows_of(cond, rows, num), uncond and rows_of(uncond, rows, num)
            return solve(x_T, *branches, guidance, generators, len(indices), job)

        return batch

    def _captures(self, device: torch.device) -> bool:
        if self._graph is True and not capture.can_capture(device):
            raise ValueError(f"graph=True needs a CUDA device; got {device}")
        return bool(self._graph) and capture.can_capture(device)

    def _solve(
        self,
        x_T: Tensor,
        cond: Conditioning,
        uncond: Conditioning | None,
        guidance: float,
        generators: Generators,
        count: int,
        job: object,
    ) -> Tensor:
        """Only the first `count` images are wanted; any others are padding."""
        if not count:
            return x_T.clone()
        with self._network.running(x_T):
            program = self._program(x_T, cond, uncond, job)
            program.begin(x_T, cond, uncond, guidance)
            state = program.x[:count]
            for index, t_prev in enumerate([*self.timesteps[1:], -1]):
                program.advance(index, generators)
                if self.after_step is not None:
                    shown = state.clone()  # the caller may keep it
                    edited = self.after_step(shown, t_prev)
                    state.copy_(shown if edited is None else _same_shape(edited, state))
            return state.to(x_T.dtype, copy=True)

    def _program(
        self, x_T: Tensor, cond: Conditioning, uncond: Conditioning | None, job: object
    ) -> Program:
        key = None
        if self._captures(x_T.device):
            layouts = describe({"x_T": x_T}), describe(cond), describe(uncond)
            key = layouts, requested.get(), self._network.fingerprint(x_T.device, job)
            if self._cached is not None and self._cached[0] == key:
                return self._cached[1]
        self._cached = None  # frees the old graph's memory before the new one needs it
        program = Program(self.model, self._network, self._plan, x_T, cond, uncond)
        if key is not None:
            try:
                program.graph = capture.capture(program.step, x_T.device)
                self._cached = key, program
            except RuntimeError as error:
                if self._graph is True:
                    raise
                program.step()  # a fault that has nothing to do with capturing shows here
                self._graph = False
                warnings.warn(f"the network runs without a CUDA graph: {error}", stacklevel=4)
        return program


def _same_shape(edited: Tensor, state: Tensor) -> Tensor:
    if not isinstance(edited, Tensor) or edited.shape != state.shape:
        raise ValueError(f"after_step must return None or a tensor of shape {tuple(state.shape)}")
    return edited
