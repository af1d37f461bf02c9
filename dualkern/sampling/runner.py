"""One plan on one model: its network, and the captured step that calls share."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import graphs
from ..backends import FallbackWarning
from ..models import Denoiser
from ..ops import Heads
from .conditioning import Conditioning, describe, flattened, unflattened
from .network import Network
from .noise import Generators
from .plans import Plan
from .program import Program
from .traces import Trace, trace


class Options(NamedTuple):
    dtype: torch.dtype | None
    compile: bool
    fuse: bool
    graph: bool | Literal["auto"]

    def captures(self, device: torch.device) -> bool:
        if self.graph is True and not graphs.can_capture(device):
            raise ValueError(f"graph=True needs a CUDA device; got {device}")
        return bool(self.graph) and graphs.can_capture(device)


class Inputs(NamedTuple):
    x_T: Tensor
    cond: Conditioning
    uncond: Conditioning | None
    guidance: float

    def flat(self) -> "Inputs":
        uncond = None if self.uncond is None else flattened(self.uncond)
        return self._replace(cond=flattened(self.cond), uncond=uncond)


class Runner:
    def __init__(self, model: Denoiser, plan: Plan, options: Options) -> None:
        self.plan, self._options = plan, options
        self.network = Network(
            model, plan.timesteps, options.dtype, options.compile, options.fuse, plan.adapter
        )
        self._cached: tuple[Hashable, Program] | None = None
        self._capturable, self._reserved = True, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without the graph and the buffers, which belong to this process."""
        return Runner, (self.network.model, self.plan, self._options)

    def trace(self, inputs: Inputs, generators: Generators) -> Trace:
        inputs = inputs.flat()
        with self.network.running(inputs.x_T):
            program = self._new_program(inputs)
            program.begin(*inputs)
            return trace(program, generators)

    def begin(self, inputs: Inputs, job: object) -> Program:
        """A program at the start of a trajectory. Call this while the network is refreshed."""
        inputs = inputs.flat()
        replays = self._replays(inputs.x_T.device)
        program = self._captured(inputs, job) if replays else self._new_program(inputs)
        program.begin(*inputs)
        return program

    @contextmanager
    def stepwise(self, program: Program) -> Iterator[Callable[[Tensor, int, Generators], Tensor]]:
        """Yields a function from one state to the next. In between, the model is anyone's.

        The graph's buffers stay reserved, so other trajectories run without it meanwhile.
        """
        version, reserves = self.network.version, program.graph is not None

        def advance(state: Tensor, index: int, generators: Generators) -> Tensor:
            with self.network.running(program.x):
                if program.graph is not None and self.network.version is not version:
                    program.graph = self._cached = None  # the other steps run eagerly
                rows = program.x[: len(state)].copy_(state)
                program.advance(index, generators)
                return rows.clone()

        try:
            if reserves:
                self._reserved = True
            yield advance
        finally:
            if reserves:
                self._reserved = False

    def _replays(self, device: torch.device) -> bool:
        if not self._options.captures(device):
            return False
        # Such hooks move weights, or keep state, from Python, and a replay runs no Python.
        if self.network.has_library_hooks and self._options.graph is True:
            raise ValueError("graph=True cannot replay the hooks of accelerate or diffusers")
        return self._capturable and not (self.network.has_library_hooks or self._reserved)

    def _captured(self, inputs: Inputs, job: object) -> Program:
        x_T, cond, uncond, _ = inputs
        # What a function closes over cannot be seen, so its graph serves one job.
        seen = isinstance(self.network.model.net, torch.nn.Module)
        layouts = describe({"x_T": x_T}), describe(cond), describe(uncond)
        key = layouts, self.network.version, None if seen else job
        if self._cached is not None:
            if self._cached[0] == key:
                return self._cached[1]
            self.network.finish()
        self._cached = None  # frees the old graph's memory before the new one needs it
        program = self._new_program(inputs)
        try:
            program.graph = graphs.capture(program.step, x_T.device)
            self._cached = key, program
            self.network.accept_changes()
        except RuntimeError as error:
            if self._options.graph is True:
                raise
            program.step()  # a fault that has nothing to do with capturing shows here
            self._capturable = False
            warnings.warn(
                f"the network runs without a CUDA graph: {error}", FallbackWarning, stacklevel=5
            )
        return program

    def _new_program(self, inputs: Inputs) -> Program:
        network = self.network  # not self: a cycle would keep the graph's memory after a sampler

        def call(x_t: Tensor, t: Tensor, /, **flat: Any) -> Tensor | Heads:
            return network(x_t, t, **unflattened(flat))

        return Program(network.model, call, self.plan, *inputs[:3])
