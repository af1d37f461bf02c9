"""What torch is doing around a call. Its private queries, which have no public twin, stay here."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_OR_ABSENT = frozenset({*PLAIN_TENSORS, type(None)})


def is_transformed() -> bool:
    """Under torch.func or forward-mode differentiation, which only plain torch can follow."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(gradient: Tensor | None) -> bool:
    """Whether this comes from torch.autograd.grad(is_grads_batched=True)."""
    return gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode needs to see ops in the dispatcher."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def is_observed(tensors: Iterable[Tensor | None]) -> bool:
    return is_traced() or not _PLAIN_OR_ABSENT.issuperset(map(type, tensors))


def allows_tf32(linear: bool) -> bool:
    """Torch's own setting. By default convolutions use TF32, and linear layers do not."""
    backends: Any = torch.backends
    settings = backends.cuda.matmul if linear else backends.cudnn.conv
    return settings.fp32_precision == "tf32"
