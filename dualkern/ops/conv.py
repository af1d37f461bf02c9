"""Convolution with its neighbours folded in: in plain torch, and in C++ with a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.layers import Filter, Window, conv_layer, filter_gradient_layer, new_tensor
from .context import is_batched, is_observed, is_transformed


def convolve_in_torch(
    parts: Sequence[Tensor], filter: Filter, window: Window, residual: Tensor | None, scale: float
) -> Tensor:
    """(convolution + residual)·scale, of the parts' concatenation."""
    weight, bias = filter
    # On a GPU torch gives TF32 to convolutions, and by default not to linear layers.
    gains_tf32 = weight.ndim == 4 and weight.is_cuda and parts[0].dtype is torch.float32
    if filter.size == 1 and not gains_tf32:
        # A product for each part spares concatenating them.
        weights = weight.flatten(1).split([part.shape[1] for part in parts], 1)
        tokens = [part.permute(0, 2, 3, 1) for part in parts]
        out = F.linear(tokens[0], weights[0], bias)
        for more, columns in zip(tokens[1:], weights[1:], strict=True):
            out = torch.addmm(out.flatten(0, 2), more.flatten(0, 2), columns.T).view(out.shape)
        out = out.permute(0, 3, 1, 2)
    else:
        x = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), 1)
        if window.upsample:
            x = F.interpolate(x, scale_factor=2.0)
        if not window.pad_before:
            x = F.pad(x, (0, 1, 0, 1))
        out = F.conv2d(x, weight, bias, window.stride, int(window.pad_before and filter.size > 1))
    out = out if residual is None else out + residual
    return out if scale == 1 else out * scale


def convolve_natively(
    parts: Sequence[Tensor], filter: Filter, window: Window, residual: Tensor | None, scale: float
) -> Tensor:
    """The same, for float32 on a CPU."""
    return _Convolution.apply(window, scale, residual, *filter, *parts)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        window, scale, residual, weight, bias, *parts = arguments
        ctx.save_for_backward(weight, *parts)
        ctx.window, ctx.scale = window, scale
        filter, parts = Filter(weight, bias), [channels_last(part) for part in parts]
        residual = None if residual is None else channels_last(residual)
        size = window.output_size(parts[0], filter.size)
        out = new_tensor((len(parts[0]), len(weight), *size), parts[0])
        conv_layer(parts, [filter], window, out, residual=residual, scale=scale)()
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        _, _, _, needs_weight, needs_bias, *needs_parts = ctx.needs_input_grad
        upstream = upstream if ctx.scale == 1 else upstream * ctx.scale
        watched = is_transformed() or is_batched(upstream) or is_observed([upstream])
        if torch.is_grad_enabled() or watched:
            by_weight, *by_parts = _gradients_in_torch(weight, parts, ctx.window, upstream)
        else:
            upstream = channels_last(upstream)
            by_weight = _by_weight(weight, parts, ctx.window, upstream) if needs_weight else None
            weights = weight.split([part.shape[1] for part in parts], 1)
            by_parts = [
                _by_input(columns, part, ctx.window, upstream) if needed else None
                for columns, part, needed in zip(weights, parts, needs_parts, strict=True)
            ]
        by_residual = upstream if ctx.needs_input_grad[2] else None
        by_bias = upstream.sum((0, 2, 3)) if needs_bias else None
        return None, None, by_residual, by_weight, by_bias, *by_parts


def _gradients_in_torch(
    weight: Tensor, parts: Sequence[Tensor], window: Window, upstream: Tensor
) -> tuple[Any, ...]:
    def convolve(weight: Tensor, *parts: Tensor) -> Tensor:
        return convolve_in_torch(parts, Filter(weight), window, None, 1.0)

    return torch.func.vjp(convolve, weight, *parts)[1](upstream)


def _by_weight(weight: Tensor, parts: Sequence[Tensor], window: Window, upstream: Tensor) -> Tensor:
    size = Filter(weight).size
    grad = new_tensor((*weight.shape[:2], size, size), weight)
    filter_gradient_layer([channels_last(part) for part in parts], window, upstream, grad)()
    return grad if weight.ndim == 4 else grad.flatten(1)


def _by_input(weight: Tensor, x: Tensor, window: Window, upstream: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    if window.stride > 1:
        # A strided convolution is a plain one, most of whose outputs are dropped.
        spread, first = (
            new_tensor((batch, len(weight), height, width), x).zero_(),
            1 - window.pad_before,
        )
        spread[..., first :: window.stride, first :: window.stride] = upstream
        upstream = spread
    grad = new_tensor((batch, channels, *upstream.shape[2:]), x)
    conv_layer([upstream], [Filter(weight)], Window(), grad, transposed=True)()
    return F.avg_pool2d(grad, 2, divisor_override=1) if window.upsample else grad
