import copy
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..backends import reference
from ..models import Denoiser
from ..models.digest import had_digest
from ..models.placement import library_hooks, modules_of
from ..models.sharing import eval_mode, exclusive_use
from ..ops.checks import Image, number
from ..schedule import check_count
from .conditioning import Conditioning, checked_branches, rows_of
from .noise import Generators, fill_normal, image_generators
from .plans import TUNED, Gate, Request, make_plan, offered_table
from .runner import Inputs, Options, Runner
from .traces import Trace, mean_gates


class Sampler:
    """Draws samples from a model. On CUDA it replays a CUDA graph.

    Without a `solver` it runs the model's table for this many steps, if there is one that was
    fitted under the other settings, and otherwise a closed-form solver.

    `timesteps`, a falling list, replaces `steps` and `spacing`. `after_step(x, t)` sees the state
    at each timestep reached, −1 at the end, and may return another. `device` moves the model.
    `dtype` is the network's precision: the state stays float32. With `fuse`, diffusers' blocks run
    on our kernels during a call; the model itself is left as it was. `gate` replaces a dual
    model's own: "x", "eps", "mean", "switch:T", or x̂'s weight at each step.

    Each call reads the model as it is then. Threads may share a sampler, or a model: their calls
    wait for one another, except while `after_step` runs.
    """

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
        self.model, self.after_step = model, after_step
        self._device = torch.empty(0, device=device).device
        self._options, self._clip = Options(dtype, compile, fuse, graph), clip
        if timesteps is not None:
            timesteps = timesteps.tolist() if isinstance(timesteps, Tensor) else list(timesteps)
        self._request = Request(
            steps, solver, spacing, eta, None, clip_mode, timesteps, copy.copy(gate)
        )
        self._guidance: float | None = None
        # One with a table and one without, since calls may alternate between guidance scales.
        self._runners: dict[bool, tuple[Hashable, Runner]] = {}
        if device is not None:
            with exclusive_use(modules := modules_of(model)):
                # Hooks that place the weights there already must not be overruled.
                if self.device != self._device or not any(map(library_hooks, modules)):
                    model.to(device)
        self._current(None)  # refuses bad settings at once

    @property
    def timesteps(self) -> list[int]:
        return list(self._current(self._guidance).plan.timesteps)

    @property
    def options(self) -> dict[str, Any]:
        """What decides the samples, for a job to record."""
        return {
            **self._current(self._guidance).plan.options,
            "dtype": str(self._options.dtype or torch.float32).removeprefix("torch."),
            "after_step": self.after_step is not None,
        }

    def for_guidance(self, guidance: float) -> Self:
        """This sampler, with the `options` and `timesteps` of calls at this scale.

        A table holds only for its own scale.
        """
        twin = copy.copy(self)
        twin._guidance = number(guidance, "guidance")
        twin._current(guidance)
        return twin

    def _current(self, guidance: float | None) -> Runner:
        with exclusive_use(modules := modules_of(self.model)):
            return self._runner(guidance, modules)

    def _runner(self, guidance: float | None, modules: Sequence[nn.Module]) -> Runner:
        """The runner for the model as it is now. The caller has exclusive use of its modules."""
        model, request = self.model, self._request
        if guidance is None:
            named = model.tables.get(request.steps) if request.solver == TUNED else None
            guidance = 1.0 if named is None else named.guidance
        clip = model.clip if self._clip == "model" else self._clip
        request = request._replace(clip=clip, guidance=guidance)
        table, stale = offered_table(model, request), None
        if table is not None and not had_digest(model, modules, table.model):
            table, stale = None, table
        settings = model.schedule, model.prediction, model.channel_dim, model.learned_variance
        key = model, settings, clip, table, stale
        known, runner = self._runners.get(table is None, (None, None))
        if runner is not None and known == key:
            return runner

        if stale is not None:
            cause = (
                f"the {request.steps}-step table was fitted to other weights or another schedule"
            )
            if request.solver == TUNED:
                raise ValueError(f"{cause}; tune again, or choose another solver")
            warnings.warn(f"{cause}, so it is not used", stacklevel=4)
        fresh = Runner(model, make_plan(model, request, table), self._options)
        fresh.network.check()
        if request.gate == "mean":

            def run(x_T: Tensor, generator: Generators) -> Trace:
                return fresh.trace(self._checked(x_T, None, None, 1.0, generator), generator)

            fresh.plan = fresh.plan._replace(gates=mean_gates(model, run, self.device))
        if runner is not None:
            runner.network.finish()
        self._runners[table is None] = key, fresh
        return fresh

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
        inputs = self._checked(x_T, cond, uncond, guidance, generator)
        return self._solve(inputs, generator, len(x_T), job=object())

    def trace(
        self,
        x_T: Tensor,
        cond: Conditioning | None = None,
        uncond: Conditioning | None = None,
        guidance: float = 1.0,
        generator: Generators = None,
    ) -> Trace:
        """Every state, estimate and gate of a run. It uses no graph, and skips `after_step`."""
        inputs = self._checked(x_T, cond, uncond, guidance, generator)
        return self._current(guidance).trace(inputs, generator)

    def _checked(
        self,
        x_T: Tensor,
        cond: Conditioning | None,
        uncond: Conditioning | None,
        guidance: float,
        generator: Generators,
    ) -> Inputs:
        Image(x_T, "x_T", self.model.channel_dim)
        if (weight := self.model.first_weight()) is not None and x_T.device != weight.device:
            raise ValueError(f"x_T must be on the model's device, {self.device}; got {x_T.device}")
        if isinstance(generator, Sequence) and len(generator) != len(x_T):
            raise ValueError(f"generator must list {len(x_T)} generators; got {len(generator)}")
        return Inputs(
            x_T, *checked_branches(self.model, len(x_T), cond, uncond, guidance), guidance
        )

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
        pads = self._options.compile or self._options.captures(device)
        shape, job = self.model.shape, object()

        def batch(start: int) -> Tensor:
            indices = range(start, min(start + batch_size, num))
            size = min(batch_size, num) if pads else len(indices)
            generators = image_generators(seed, indices, device)
            x_T = fill_normal(torch.zeros(size, *shape, dtype=dtype, device=device), generators)
            rows = torch.arange(start, start + size, device="cpu").clamp(max=num - 1)
            branches = rows_of(cond, rows, num), uncond and rows_of(uncond, rows, num)
            return self._solve(Inputs(x_T, *branches, guidance), generators, len(indices), job)

        return batch

    def _solve(self, inputs: Inputs, generators: Generators, count: int, job: object) -> Tensor:
        """Only the first `count` images are wanted; any others are padding."""
        x_T, after_step = inputs.x_T, self.after_step
        if not count:
            return x_T.clone()
        with eval_mode() as hold, ExitStack() as trajectory:
            with exclusive_use(modules := modules_of(self.model)):
                hold(modules)
                runner = self._runner(inputs.guidance, modules)
                trajectory.enter_context(runner.network.precision(x_T))
                with runner.network.refreshed(x_T, modules):
                    program = runner.begin(inputs, job)
                    if after_step is None:
                        for index in range(len(runner.plan.timesteps)):
                            program.advance(index, generators)
                        return program.x[:count].to(x_T.dtype, copy=True)
                advance = trajectory.enter_context(runner.stepwise(program))
            state = x_T[:count]
            for index, t_prev in enumerate([*runner.plan.timesteps[1:], -1]):
                shown = advance(state, index, generators)
                edited = after_step(shown, t_prev)
                state = shown if edited is None else _same_shape(edited, shown)
            return torch.empty_like(shown, dtype=x_T.dtype).copy_(state)


def _same_shape(edited: Tensor, state: Tensor) -> Tensor:
    if not isinstance(edited, Tensor) or edited.shape != state.shape:
        raise ValueError(f"after_step must return None or a tensor of shape {tuple(state.shape)}")
    return edited
