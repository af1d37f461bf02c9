"""The kernels as torch.library ops, for compilers, tracers and tensor subclasses."""

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from ..backends import requested
from ..backends.call import Inputs, Options
from . import execute

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
}
_ARGUMENTS = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}"
    for group in (Inputs, Options)
    for name, kind in get_type_hints(group).items()
)


def regroup(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    count = len(Inputs._fields)
    return Inputs(*arguments[:count]), Options(*arguments[count:])


@torch.library.custom_op("dualkern::fused", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def fused(*arguments: Any) -> list[Tensor]:
    inputs, options = regroup(arguments)
    return execute.Execution(options, requested.get()).forward(inputs)


@fused.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return execute.allocate_outputs(*regroup(arguments))


@torch.library.custom_op(
    "dualkern::fused_backward",
    mutates_args=(),
    schema=f"(Tensor?[] upstream, bool[] needed, str? backend, {_ARGUMENTS}) -> Tensor[]",
)
def fused_backward(
    upstream: list[Tensor | None], needed: list[bool], backend: str | None, *arguments: Any
) -> list[Tensor]:
    """The gradients of the needed inputs only."""
    inputs, options = regroup(arguments)
    execution = execute.Execution(options, backend or requested.get())
    grads = execution.backward(inputs, upstream, tuple(needed))
    return [grad for grad in grads if grad is not None]


@fused_backward.register_fake
def _(_upstream: Any, needed: list[bool], _backend: Any, *arguments: Any) -> list[Tensor]:
    grads = execute.allocate_grads(regroup(arguments)[0], needed)
    return [grad for grad in grads if grad is not None]
