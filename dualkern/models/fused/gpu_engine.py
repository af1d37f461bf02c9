"""Inference on a GPU: each convolution runs on whichever kernel proved right and fastest there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backends.layers import Filter, Window, new_tensor
from ...backends.norm import Norm
from ...backends.triton import conv, pack
from ...ops.context import allows_tf32
from ...ops.conv_choice import ConvShape, choose
from ...ops.norm import normalize
from .engines import PLAIN, Engine, Shortcut


class GpuEngine(Engine):
    """Serves one network, on one stream at a time, for as long as its weights do not move."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._dtype, self._arrivals = dtype, conv.new_arrivals(device)
        self._packs: dict[tuple[int, ...], pack.Packed] = {}
        self._packer: pack.Packer | None = None

    def refresh(self) -> None:
        """Packed weights keep their addresses, for a CUDA graph that reads them."""
        self._packer = self._packer or pack.Packer(self._packs.values())
        self._packer()

    def conv(
        self,
        parts: Sequence[Tensor],
        filters: Sequence[Filter],
        norm: Norm | None = None,
        window: Window = PLAIN,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        parts = parts if norm is None else [normalize(parts, norm)]
        out = None
        if len(parts) == 1:
            out = self._in_triton(parts[0], filters, window, residual, None, scale)
        return super().conv(parts, filters, None, window, residual, scale) if out is None else out

    def conv_with_shortcut(
        self, x: Tensor, filter: Filter, norm: Norm | None, shortcut: Shortcut, scale: float
    ) -> Tensor:
        x = x if norm is None else normalize([x], norm)
        out = self._in_triton(x, [filter], PLAIN, None, shortcut, scale)
        return super().conv_with_shortcut(x, filter, None, shortcut, scale) if out is None else out

    def _in_triton(
        self,
        x: Tensor,
        filters: Sequence[Filter],
        window: Window,
        residual: Tensor | None,
        shortcut: Shortcut | None,
        scale: float,
    ) -> Tensor | None:
        """None where torch's kernels are to run instead."""
        is_linear, size = filters[0].weight.ndim == 2, filters[0].size
        if self._dtype is torch.float32 and not allows_tf32(is_linear):
            return None
        shortcuts = tuple(map(self.laid_out, shortcut.parts)) if shortcut else ()
        outputs = sum(len(weight) for weight, _ in filters)
        shape = ConvShape(
            *(tuple(x.shape), outputs, size, window),
            *(tuple(part.shape[1] for part in shortcuts), residual is not None, self._dtype),
        )
        if (tiling := choose(shape, x.device)) is None:
            return None
        weight, bias, _ = self._packed(filters, shortcut and shortcut.filter, window)
        out = new_tensor((len(x), outputs, *window.output_size(x, size)), weight)
        if weight.shape[1] != pack.depth(x.shape[1], size, window.upsample) + sum(shape.shortcuts):
            raise ValueError(f"a layer of {filters[0].weight.shape[1]} inputs got {x.shape[1]}")
        if any(y.shape[2:] != out.shape[2:] for y in shortcuts) or (
            residual is not None and residual.shape != out.shape
        ):
            raise ValueError(f"a block's input does not fit its output, {tuple(out.shape)}")
        residual = None if residual is None else self.laid_out(residual)
        operands = self.laid_out(x), shortcuts, weight, bias, size, window, residual
        conv.run(conv.ConvCall(*operands, scale, out, self._arrivals), tiling)
        return out

    def _packed(
        self, filters: Sequence[Filter], shortcut: Filter | None, window: Window
    ) -> pack.Packed:
        every = [*filters, shortcut] if shortcut else filters
        key = *(id(tensor) for filter in every for tensor in filter), window.upsample
        if key not in self._packs:
            self._packs[key] = pack.packed(filters, shortcut, window.upsample, self._dtype)
            pack.Packer([self._packs[key]])()
            self._packer = None
        return self._packs[key]

    def laid_out(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype, memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
        return x.clone() if x.data_ptr() % 16 else x  # a kernel was proved on aligned memory
