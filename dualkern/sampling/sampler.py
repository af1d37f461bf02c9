import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from ..backends import reference, requested
from ..models import Denoiser
from ..ops.checks import Image, check_clip, check_eta, number
from ..schedule import check_count
from . import capture
from .guidance import with_labels
from .network import Network
from .noise import Generators, fill_normal, image_generators
from .program import Conditioning, Program, Settings
from .solvers import solver_table


class Sampler:
    """Draws samples from a model. On CUDA it compiles the network and replays a CUDA graph.

    `timesteps`, a falling list, replaces `steps` and `spacing`. `after_step(x, t)` sees the state
    at each timestep reached, −1 at the end, and may return another. `device` moves the model.
    `dtype` is the network's precision: the state stays float32. With `fuse`, diffusers' blocks run
    on our kernels during a call; the model itself is left as it was.
    """

    def __init__(
        self,
        model: Denoiser,
        steps: int = 10,
        solver: str = "ddim",
        spacing: str = "trailing",
        eta: float = 0.0,
        clip: float | Literal["model"] | None = "model",
        *,
        clip_mode: str = "rederive",
        timesteps: Sequence[int] | Tensor | None = None,
        after_step: Callable[[Tensor, int], Tensor | None] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        compile: bool | None = None,
        graph: bool | Literal["auto"] = "auto",
        fuse: bool = True,
    ) -> None:
        if not isinstance(model, Denoiser):
            raise TypeError(f"model must be a dualkern.Denoiser; got {type(model).__name__}")
        if graph not in ("auto", True, False):
            raise ValueError(f"graph must be 'auto', True or False; got {graph!r}")
        spaced = model.schedule.timesteps(steps, spacing) if timesteps is None else timesteps
        self.timesteps = _checked_timesteps(spaced, model)
        bound, keep = check_clip(model.clip if clip == "model" else clip, clip_mode)
        table = solver_table(
            solver, model.schedule, self.timesteps, model.prediction, check_eta(eta), keep
        )
        self.model, self.after_step = model, after_step
        self._settings, self._graph = Settings(table, self.timesteps, bound, keep), graph
        self.options = {  # what decides the samples, for a job to record
            "steps": len(self.timesteps),
            "spacing": spacing if timesteps is None else self.timesteps,
            **{"solver": solver, "eta": eta, "clip": bound or None, "clip_mode": clip_mode},
            "dtype": str(dtype or torch.float32).removeprefix("torch."),
            "after_step": after_step is not None,
        }
        self._network = Network(model, self.timesteps, dtype, compile, fuse)
        self._device = torch.empty(0, device=device).device
        if device is not None:
            model.to(device)
        self._cached: tuple[Hashable, Program] | None = None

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
        Image(x_T, "x_T", self.model.channel_dim)
        if self.model.first_weight() is not None and x_T.device != self.device:
            raise ValueError(f"x_T must be on the model's device, {self.device}; got {x_T.device}")
        if isinstance(generator, Sequence) and len(generator) != len(x_T):
            raise ValueError(f"generator must list {len(x_T)} generators; got {len(generator)}")
        cond, uncond = _checked_branches(self.model, len(x_T), cond, uncond, guidance)
        return self._solve(x_T, cond, uncond, guidance, generator, len(x_T), job=object())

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
        cond, uncond = _checked_branches(self.model, num, cond, uncond, guidance)
        device, weight = self.device, self.model.first_weight()
        dtype = torch.float32 if weight is None else reference.working_dtype(weight)
        # A short last batch is padded where another size would be compiled or captured anew.
        pads = self._network.compiles(device) or self._captures(device)
        shape, job = self.model.shape, object()

        def batch(start: int) -> Tensor:
            indices = range(start, min(start + batch_size, num))
            size = min(batch_size, num) if pads else len(indices)
            generators = image_generators(seed, indices, device)
            x_T = fill_normal(torch.zeros(size, *shape, dtype=dtype, device=device), generators)
            rows = torch.arange(start, start + size, device="cpu").clamp(max=num - 1)
            branches = _rows_of(cond, rows, num), uncond and _rows_of(uncond, rows, num)
            return self._solve(x_T, *branches, guidance, generators, len(indices), job)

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
                if program.noise is not None and program.adds_noise[index]:
                    fill_normal(program.noise, generators)
                program.advance(index)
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
            layouts = _describe({"x_T": x_T}), _describe(cond), _describe(uncond)
            key = layouts, requested.get(), self._network.fingerprint(x_T.device, job)
            if self._cached is not None and self._cached[0] == key:
                return self._cached[1]
        self._cached = None  # frees the old graph's memory before the new one needs it
        like = x_T.to(reference.working_dtype(x_T))
        program = Program(self.model, self._network, self._settings, like, cond, uncond)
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


def _checked_timesteps(timesteps: Sequence[int] | Tensor, model: Denoiser) -> list[int]:
    values = timesteps.tolist() if isinstance(timesteps, Tensor) else list(timesteps)
    for t in values:
        check_count(t, "each of timesteps", least=0, most=len(model.schedule) - 1)
    if not values or any(t <= t_prev for t, t_prev in pairwise(values)):
        raise ValueError(f"timesteps must be a strictly falling list, not empty; got {values}")
    if values[0] > model.schedule.last_timestep(model.prediction):
        raise ValueError(
            f"an epsilon model cannot start at t = {values[0]}, where the schedule has no signal; "
            "use spacing='leading' or lower timesteps"
        )
    return [int(t) for t in values]


def _checked_branches(
    model: Denoiser,
    num: int,
    cond: Conditioning | None,
    uncond: Conditioning | None,
    guidance: float,
) -> tuple[Conditioning, Conditioning | None]:
    """The conditioning of each network call in a step; without guidance there is one call."""
    for name, branch in (("cond", cond), ("uncond", uncond)):
        if branch is not None and not isinstance(branch, Mapping):
            raise TypeError(f"{name} must be a dict of tensors; got {type(branch).__name__}")
    guided = number(guidance, "guidance") != 1
    if guided and uncond is None and not model.classes:
        raise ValueError(f"uncond is required with guidance={guidance}; it may be {{}}")
    return with_labels(model, num, cond or {}, (uncond or {}) if guided else None)


def _same_shape(edited: Tensor, state: Tensor) -> Tensor:
    if not isinstance(edited, Tensor) or edited.shape != state.shape:
        raise ValueError(f"after_step must return None or a tensor of shape {tuple(state.shape)}")
    return edited


def _rows_of(cond: Conditioning, rows: Tensor, num: int) -> Conditioning:
    chosen = dict(cond)
    for name, value in cond.items():
        if isinstance(value, Tensor) and value.ndim:
            if len(value) not in (1, num):
                raise ValueError(f"{name} must have 1 or {num} rows; got {len(value)}")
            chosen[name] = value.expand(num, *value.shape[1:])[rows]
    return chosen


def _describe(cond: Conditioning | None) -> Hashable:
    """What a graph has baked in. A value that might change unseen equals nothing."""

    def describe(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype, value.device
        return value if isinstance(value, int | float | str | None) else object()

    return None if cond is None else tuple((name, describe(x)) for name, x in cond.items())
