"""GroupNorm with SiLU: what a backend is asked to do, and its definition in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import working_dtype

# Kernels describe each sample's channels by a table, batch × 5 × channels, of
# center, slope, offset, rstd and level (csrc/layers/layers.h):
#   normalised = (x − center)·rstd + level        result = (x − center)·slope + offset
TABLE_ROWS = 5


class Norm(NamedTuple):
    """normalise(x + add)·gain + bias, then SiLU if asked. Tensors are (C,), (1, C) or (B, C)."""

    add: Tensor | None
    gain: Tensor | None
    bias: Tensor | None
    groups: int
    eps: float
    silu: bool


class NormCall(NamedTuple):
    parts: Sequence[Tensor]  # dense, and all in one layout; they stand for their concatenation
    planar: bool  # NCHW, not channels-last
    norm: Norm
    table: Tensor
    out: Tensor | None  # the result; in a backward call, the concatenation's gradient
    upstream: Tensor | None = None
    sums: Tensor | None = None  # 3 × batch × channels, for the gradients of add, gain and bias


def evaluate(parts: Sequence[Tensor], norm: Norm) -> Tensor:
    x = (parts[0] if len(parts) == 1 else torch.cat(tuple(parts), 1)).to(working_dtype(parts[0]))
    add, gain, bias = (
        None if v is None else v.to(x.dtype).view(*v.shape, *[1] * (x.ndim - 2)) for v in norm[:3]
    )
    x = x if add is None else x + add
    # Contiguous, because torch's channels-last CPU kernel takes the variance as E[x²] − E[x]².
    x = torch.group_norm(x.contiguous(), norm.groups, eps=norm.eps) if x.numel() else x
    x = x if gain is None else x * gain
    x = x if bias is None else x + bias
    return (F.silu(x) if norm.silu else x).to(parts[0].dtype)


def gradients(parts: Sequence[Tensor], norm: Norm, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The `out` and `sums` of a backward call, themselves differentiable."""
    x = torch.cat(tuple(parts), 1)
    zero = x.new_zeros(x.shape[:2], dtype=working_dtype(x))
    terms = (
        zero + (absent if v is None else v) for v, absent in zip(norm[:3], (0, 1, 0), strict=True)
    )

    def result(x: Tensor, add: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return evaluate([x], Norm(add, gain, bias, *norm[3:]))

    grad, *sums = torch.func.vjp(result, x, *terms)[1](upstream)
    return grad, torch.stack(sums)


def run(call: NormCall) -> None:
    assert call.out is not None
    if call.upstream is None or call.sums is None:
        call.out.copy_(evaluate(call.parts, call.norm))
        call.table.zero_()
    else:
        grad, sums = gradients(call.parts, call.norm, call.upstream)
        call.out.copy_(grad)
        call.sums.copy_(sums)
