"""Two ways to run the few layers that blocks are made of."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends import layer_backend, requested
from ...backends.layers import Filter, Window, attention_layer, conv_layer, new_tensor, norm_layer
from ...backends.norm import TABLE_ROWS, Norm, NormCall
from ...ops.context import is_observed, is_transformed
from ...ops.conv import channels_last, convolve_in_torch, convolve_natively
from ...ops.norm import normalize

PLAIN = Window()


class Engine:
    """Differentiable, for any device and dtype: our norm between torch's products, or ours."""

    def __init__(self, convolve: Callable[..., Tensor] = convolve_in_torch) -> None:
        self._convolve = convolve

    def conv(
        self,
        parts: Sequence[Tensor],
        filters: Sequence[Filter],
        norm: Norm | None = None,
        window: Window = PLAIN,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """(convolution + residual)·scale. Parts and filters stand for their concatenations."""
        if norm is not None:
            parts = [normalize(parts, norm)]
        joined = filters[0] if len(filters) == 1 else Filter(*map(_join, zip(*filters, strict=True)))
        return self._convolve(parts, joined, window, residual, scale)

    def attend(self, queries: Tensor, keys_and_values: Tensor, heads: int, width: int) -> Tensor:
        """Queries are the first channels of one image; keys and values, the last of the other."""
        query = queries.permute(0, 2, 3, 1).split(width, -1)
        *_, key, value = query if keys_and_values is queries else keys_and_values.permute(0, 2, 3, 1).split(width, -1)
        by_head = [x.flatten(1, 2).unflatten(2, (heads, -1)).transpose(1, 2) for x in (query[0], key, value)]
        out = F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2])
        return out.transpose(1, 2).reshape(query[0].shape).permute(0, 3, 1, 2)

    def apply(self, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
        """For the rare step that has no kernel."""
        return function(*images)


class CpuEngine(Engine):
    """Float32 without gradients. A convolution normalises its input as it reads it."""

    def new(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return new_tensor(shape, like)

    def run(self, step: Callable[[], object]) -> None:
        step()

    def conv(
        self,
        parts: Sequence[Tensor],
        filters: Sequence[Filter],
        norm: Norm | None = None,
        window: Window = PLAIN,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        x, table = parts[0], None
        if norm is not None:
            channels = sum([part.shape[1] for part in parts])
            table = self.new((len(x), TABLE_ROWS, channels), x)
            self.run(norm_layer(NormCall(parts, False, norm, table, None)))
        outputs = sum([len(weight) for weight, _ in filters])
        out = self.new((len(x), outputs, *window.output_size(x, filters[0].size)), x)
        silu = norm is not None and norm.silu
        self.run(
            conv_layer(parts, filters, window, out, table=table, silu=silu, residual=residual, scale=scale)
        )
        return out

    def attend(self, queries: Tensor, keys_and_values: Tensor, heads: int, width: int) -> Tensor:
        out = self.new((len(queries), width, *queries.shape[2:]), queries)
        self.run(attention_layer(queries, keys_and_values, heads, out))
        return out

    def apply(self, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
        return channels_last(function(*images))


_GENERAL, _CPU_WITH_GRADIENTS, _CPU = Engine(), Engine(convolve_natively), CpuEngine()


def runs_natively(x: Tensor) -> bool:
    """Whether the C++ convolutions take this image."""
    if not x.is_cpu or x.dtype is not torch.float32 or is_observed([x]) or is_transformed():
        return False
    return not torch.is_autocast_enabled("cpu") and layer_backend(x, requested.get()) == "cpu"


def engine_for(x: Tensor) -> Engine:
    if not runs_natively(x):
        return _GENERAL
    return _CPU_WITH_GRADIENTS if torch.is_grad_enabled() else _CPU


def _join(tensors: Sequence[Tensor]) -> Tensor | None:
    return None if tensors[0] is None else torch.cat(tuple(tensors))
