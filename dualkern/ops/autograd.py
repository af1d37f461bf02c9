"""One backward pass, for the registered op and for the quicker direct call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import reference, requested
from ..backends.call import DIFFERENTIABLE, Inputs, Options
from . import execute
from .context import is_batched, is_observed, is_transformed
from .registration import fused, fused_backward, regroup


class Direct(torch.autograd.Function):
    """Takes the differentiable inputs; then all inputs as one tuple, the options, and the op."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, options, run = arguments[DIFFERENTIABLE:]
        _remember(ctx, inputs, options, requested.get())
        return tuple(run(inputs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, upstream), None, None, None)


def _remember(ctx: Any, inputs: Inputs, options: Options, backend: str | None) -> None:
    ctx.save_for_backward(*inputs)
    ctx.set_materialize_grads(False)
    # A CUDA backward pass runs on another thread, which does not see use_backend.
    ctx.options, ctx.backend = options, backend


def _gradients(ctx: Any, upstream: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    inputs, options = Inputs(*ctx.saved_tensors), ctx.options
    needed = ctx.needs_input_grad[:DIFFERENTIABLE]
    given = [grad for grad in upstream if grad is not None]
    if not given:
        return [None] * DIFFERENTIABLE
    if torch.is_grad_enabled() or is_transformed() or is_batched(given[0]):
        grads = reference.gradients(inputs, options, upstream, needed)
    elif is_observed((*inputs, *given)):
        grads = fused_backward(list(upstream), list(needed), ctx.backend, *inputs, *options)
    else:
        return execute.backward(inputs, options, ctx.backend, upstream, needed)
    return [grads.pop(0) if need else None for need in needed]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    # A compiled graph outlives the block that it was traced in, so it chooses when it runs.
    _remember(ctx, *regroup(inputs), None if torch.compiler.is_compiling() else requested.get())


def _backward(ctx: Any, upstream: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    constants = len(Inputs._fields) + len(Options._fields) - DIFFERENTIABLE
    return (*_gradients(ctx, upstream), *[None] * constants)


fused.register_autograd(_backward, setup_context=_setup_context)
