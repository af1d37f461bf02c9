"""One backward pass, for the registered op and for the quicker direct call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import reference, requested
from ..backends.call import DIFFERENTIABLE, Inputs, Options
from .context import is_batched, is_observed, is_transformed
from .execute import Execution
from .registration import fused, fused_backward, regroup


class Direct(torch.autograd.Function):
    """Takes the differentiable inputs, then all the inputs as one tuple, then the Execution."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, execution = arguments[DIFFERENTIABLE:]
        _remember(ctx, inputs, execution)
        return tuple(execution.forward(inputs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, upstream), None, None)


# Function.apply only adds support for torch.func, whose calls never come this way.
apply_direct = super(torch.autograd.Function, Direct).apply


def _remember(ctx: Any, inputs: Inputs, execution: Execution) -> None:
    ctx.save_for_backward(*inputs)
    ctx.set_materialize_grads(False)
    ctx.execution = execution


def _gradients(ctx: Any, upstream: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    inputs, execution = tuple.__new__(Inputs, ctx.saved_tensors), ctx.execution
    needed = ctx.needs_input_grad[:DIFFERENTIABLE]
    given = [grad for grad in upstream if grad is not None]
    if not given:
        return [None] * DIFFERENTIABLE
    if torch.is_grad_enabled() or is_transformed() or is_batched(given[0]):
        grads = reference.gradients(inputs, execution.options, upstream, needed)
    elif is_observed((*inputs, *given)):
        grads = fused_backward(
            list(upstream), list(needed), execution.backend, *inputs, *execution.options
        )
    else:
        return execution.backward(inputs, upstream, needed)
    return [grads.pop(0) if need else None for need in needed]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    tensors, options = regroup(inputs)
    # A compiled graph outlives the block that it was traced in, so it chooses when it runs.
    backend = None if torch.compiler.is_compiling() else requested.get()
    _remember(ctx, tensors, Execution(options, backend))


def _backward(ctx: Any, upstream: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    constants = len(Inputs._fields) + len(Options._fields) - DIFFERENTIABLE
    return (*_gradients(ctx, upstream), *[None] * constants)


fused.register_autograd(_backward, setup_context=_setup_context)
