"""Ways to run the few layers that blocks are made of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends import has_triton_convolutions, layer_backend, requested
from ...backends.layers import Filter, Window, attention_layer, conv_layer, new_tensor, norm_layer
from ...backends.norm import TABLE_ROWS, Norm, NormCall
from ...ops.context import allows_tf32, is_observed, is_transformed
from ...ops.conv import channels_last, convolve_in_torch, convolve_natively
from ...ops.norm import normalize

PLAIN = Window()


class Shortcut(NamedTuple):
    """A 1×1 convolution, of the parts' concatenation, that is added to another's result."""

    parts: Sequence[Tensor]
    filter: Filter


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
        return self._convolve(parts, self.join(filters), window, residual, scale)

    def conv_with_shortcut(
        self, x: Tensor, filter: Filter, norm: Norm | None, shortcut: Shortcut, scale: float
    ) -> Tensor:
        residual = self.conv(shortcut.parts, [shortcut.filter])
        return self.conv([x], [filter], norm, residual=residual, scale=scale)

    def laid_out(self, x: Tensor) -> Tensor:
        """The image as this engine's layers take it."""
        return channels_last(x)

    def refresh(self) -> None:
        """Reads the weights again, if the engine keeps anything that comes from them."""

    def join(self, filters: Sequence[Filter]) -> Filter:
        if len(filters) == 1:
            return filters[0]
        biases = [bias for _, bias in filters if bias is not None]
        return Filter(torch.cat([f.weight for f in filters]), torch.cat(biases) if biases else None)

    def attend(self, queries: Tensor, keys_and_values: Tensor, heads: int, width: int) -> Tensor:
        """Queries are the first channels of one image; keys and values, the last of the other."""
        tokens = queries.permute(0, 2, 3, 1).split(width, -1)
        same = keys_and_values is queries
        others = tokens if same else keys_and_values.permute(0, 2, 3, 1).split(width, -1)
        query, key, value = (
            x.flatten(1, 2).unflatten(2, (heads, -1)).transpose(1, 2)
            for x in (tokens[0], *others[-2:])
        )
        out = F.scaled_dot_product_attention(query, key, value)
        return out.transpose(1, 2).reshape(tokens[0].shape).permute(0, 3, 1, 2)

    def apply(self, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
        """For the rare step that has no kernel."""
        return function(*images)


class CopyingEngine(Engine):
    """Reads copies of the filters that are cast and laid out once, not in every step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._copies: dict[Tensor, Tensor] = {}
        for layer in model.modules():
            for weight in layer.parameters() if isinstance(layer, nn.Conv2d | nn.Linear) else ():
                dtype = product_dtype(weight)
                layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
                if weight.dtype is not dtype or not weight.is_contiguous(memory_format=layout):
                    self._copies[weight] = torch.empty_like(
                        weight, dtype=dtype, memory_format=layout
                    )

    def refresh(self) -> None:
        """Copies keep their addresses, for a CUDA graph that reads them."""
        for weight, copy in self._copies.items():
            copy.copy_(weight)

    def join(self, filters: Sequence[Filter]) -> Filter:
        copy = self._copies.get
        return super().join(
            [Filter(copy(w, w), None if bias is None else copy(bias, bias)) for w, bias in filters]
        )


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
        x, table = parts[0], None if norm is None else self._table(parts, norm)
        outputs = sum([len(weight) for weight, _ in filters])
        out = self.new((len(x), outputs, *window.output_size(x, filters[0].size)), x)
        silu = norm is not None and norm.silu
        self.run(
            conv_layer(
                parts, filters, window, out, table=table, silu=silu, residual=residual, scale=scale
            )
        )
        return out

    def attend(self, queries: Tensor, keys_and_values: Tensor, heads: int, width: int) -> Tensor:
        out = self.new((len(queries), width, *queries.shape[2:]), queries)
        self.run(attention_layer(queries, keys_and_values, heads, out))
        return out

    def apply(self, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
        return channels_last(function(*images))

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        self._table([x], norm, out := self.new(x.shape, x))
        return out

    def _table(self, parts: Sequence[Tensor], norm: Norm, out: Tensor | None = None) -> Tensor:
        channels = sum([part.shape[1] for part in parts])
        table = self.new((len(parts[0]), TABLE_ROWS, channels), parts[0])
        self.run(norm_layer(NormCall(parts, False, norm, table, out)))
        return table


_GENERAL, _CPU_WITH_GRADIENTS, _CPU = Engine(), Engine(convolve_natively), CpuEngine()


def runs_natively(x: Tensor) -> bool:
    """Whether the C++ convolutions take this image."""
    if not x.is_cpu or x.dtype is not torch.float32 or is_observed([x]) or is_transformed():
        return False
    return not torch.is_autocast_enabled("cpu") and layer_backend(x, requested.get()) == "cpu"


def inference_engine(model: nn.Module, weight: Tensor, compiled: bool) -> Engine:
    """For a whole network that the C++ convolutions do not take. `weight` is one of its own."""
    dtype = product_dtype(weight)
    in_triton = not compiled and layer_backend(weight, requested.get()) == "triton"
    in_triton = in_triton and has_triton_convolutions(weight.device)
    if not in_triton or (dtype is torch.float32 and not allows_tf32(linear=False)):
        return CopyingEngine(model)
    from .gpu_engine import GpuEngine  # only now is Triton known to be there

    return GpuEngine(dtype, weight.device)


def product_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return (
        torch.get_autocast_dtype(kind)
        if casts and weight.dtype is not torch.float64
        else weight.dtype
    )


def engine_for(x: Tensor) -> Engine:
    if not runs_natively(x):
        return _GENERAL
    return _CPU_WITH_GRADIENTS if torch.is_grad_enabled() else _CPU
