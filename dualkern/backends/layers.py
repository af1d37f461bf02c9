"""The network's layers in C++. Each is described once, by addresses, and can then be run often.

The kernels trust what they are told, so sizes, dtypes and layouts are checked here.
"""

import math
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layout import DTYPES
from .norm import NormCall

_CHANNELS_LAST = torch.channels_last


class Layer:
    """Keeps alive the memory whose addresses the kernel holds, though not the tensors."""

    def __init__(self, kernel: Any, *tensors: Tensor | None) -> None:
        self.kernel = kernel
        self._memory = [x.untyped_storage() for x in tensors if x is not None]

    def __call__(self) -> None:
        self.kernel.run(torch.get_num_threads())


class Filter(NamedTuple):
    weight: Tensor  # outputs × inputs, or outputs × inputs × 1 × 1, or outputs × inputs × 3 × 3
    bias: Tensor | None = None

    @property
    def size(self) -> int:
        return 1 if self.weight.ndim == 2 else self.weight.shape[2]


class Window(NamedTuple):
    """How a filter moves over an image. A 3×3 one always finds one zero past the end."""

    stride: int = 1
    pad_before: bool = True
    upsample: bool = False  # every pixel is doubled first

    def output_size(self, image: Tensor, size: int) -> tuple[int, int]:
        lost = 1 if size == 1 or self.pad_before else 2
        height, width = (
            (n * (1 + self.upsample) - lost) // self.stride + 1 for n in image.shape[2:]
        )
        return height, width


@cache
def kernels() -> Any:
    return import_module("dualkern._C").cpu


def norm_layer(call: NormCall) -> Layer:
    parts, planar, norm, table, out, upstream, sums = call
    batch, _, *sides = parts[0].shape
    vectors = [None if v is None else _dense_rows(v) for v in norm[:3]]
    kernel = kernels().Norm(
        [(part.data_ptr(), part.shape[1]) for part in parts],
        *(DTYPES.index(parts[0].dtype), planar, batch, math.prod(sides), norm.groups, norm.eps),
        *[(0, 0) if v is None else _per_channel(v, table) for v in vectors],
        *(norm.silu, table.data_ptr(), _pointer(out)),
    )
    if upstream is not None:
        kernel = kernels().NormGradient(kernel, *map(_pointer, (upstream, out, sums)))
    return Layer(kernel, *parts, *vectors, table, out, upstream, sums)


def conv_layer(
    parts: Sequence[Tensor],
    filters: Sequence[Filter],
    window: Window,
    out: Tensor,
    *,
    table: Tensor | None = None,
    silu: bool = False,
    residual: Tensor | None = None,
    scale: float = 1.0,
    transposed: bool = False,
) -> Layer:
    """out = (convolution + residual)·scale, of the parts as normalised by `table`.

    `transposed` swaps the filter's inputs and outputs and flips it, for the input's gradient.
    """
    channels = sum([part.shape[1] for part in parts])
    biases = [None if bias is None else _dense_rows(bias) for _, bias in filters]
    described = []
    for (weight, _), bias in zip(filters, biases, strict=True):
        outputs, inputs = weight.shape[:2]
        address, (by_output, by_input, by_row, by_column) = (
            _floats(weight),
            (*weight.stride(), 0, 0)[:4],
        )
        if transposed:
            address += 4 * (filters[0].size - 1) * (by_row + by_column)
            outputs, inputs, by_output, by_input = inputs, outputs, by_input, by_output
            by_row, by_column = -by_row, -by_column
        if inputs != channels or (bias is not None and bias.shape != (outputs,)):
            raise ValueError(f"a layer of shape {tuple(weight.shape)} got {channels} channels")
        described.append((address, outputs, by_output, by_input, by_row, by_column, _floats(bias)))
    if residual is not None and residual.shape != out.shape:
        raise ValueError(f"cannot add shapes {tuple(residual.shape)} and {tuple(out.shape)}")
    kernel = kernels().Conv(
        _source(parts, window, table, silu),
        _geometry(filters[0].size, window, out),
        *(described, _image(residual), scale, _image(out)),
    )
    return Layer(kernel, *parts, *[f.weight for f in filters], *biases, table, residual, out)


def filter_gradient_layer(
    parts: Sequence[Tensor], window: Window, upstream: Tensor, grad: Tensor
) -> Layer:
    """`grad` is channels-last."""
    source, geometry = _source(parts, window), _geometry(grad.shape[2], window, upstream)
    gradient = (_image(upstream), upstream.shape[1])
    kernel = kernels().FilterGradient(source, geometry, gradient, _image(grad))
    return Layer(kernel, *parts, upstream, grad)


def attention_layer(queries: Tensor, keys_and_values: Tensor, heads: int, out: Tensor) -> Layer:
    """Queries are the first channels of one image; keys and values, the last of the other.

    If that has channels for only one of the two, it is both.
    """
    batch, width = out.shape[:2]
    if len(keys_and_values) != batch:
        raise ValueError(f"attention got batches of {batch} and {len(keys_and_values)}")

    def tokens(image: Tensor, first: int) -> tuple[int, int, int]:
        _, channels, rows, columns = image.shape
        return _image(image) + 4 * (first % channels), rows * columns, channels

    key, value = tokens(keys_and_values, -2 * width), tokens(keys_and_values, -width)
    kernel = kernels().Attention(
        tokens(queries, 0), key, value, tokens(out, 0), batch, heads, width // heads
    )
    return Layer(kernel, queries, keys_and_values, out)


def new_tensor(shape: Sequence[int], like: Tensor, planar: bool = False) -> Tensor:
    """Channels-last unless planar. A large one on a CPU asks for huge pages, to fault less."""
    if planar:
        made = like.new_empty(shape)
    else:
        order = (0, *range(2, len(shape)), 1)
        made = torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
    if type(made) is Tensor and made.is_cpu and made.nbytes >= 4 << 20:
        kernels().ask_for_huge_pages(made.data_ptr(), made.nbytes)
    return made


def _source(
    parts: Sequence[Tensor], window: Window, table: Tensor | None = None, silu: bool = False
) -> tuple[Any, ...]:
    batch, _, height, width = parts[0].shape
    if any(part.shape[2:] != (height, width) or len(part) != batch for part in parts[1:]):
        raise ValueError(f"cannot join maps of shapes {[tuple(part.shape) for part in parts]}")
    described = [(_image(part), part.shape[1]) for part in parts]
    return described, batch, height, width, _pointer(table), silu, window.upsample


def _geometry(size: int, window: Window, out: Tensor) -> tuple[int, ...]:
    if not out.numel():
        raise ValueError(f"a convolution's output is empty: {tuple(out.shape)}")
    return size, window.stride, int(size == 3 and window.pad_before), *out.shape[2:]


def _dense_rows(values: Tensor) -> Tensor:
    dense = values.dtype is torch.float32 and values.stride(-1) == 1
    return values if dense else values.float().contiguous()


def _per_channel(values: Tensor, table: Tensor) -> tuple[int, int]:
    batch, _, channels = table.shape
    if values.shape not in ((channels,), (1, channels), (batch, channels)):
        raise ValueError(f"a norm of {batch} × {channels} channels got {tuple(values.shape)}")
    return _floats(values), values.stride(0) if values.numel() > channels else 0


def _pointer(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _floats(x: Tensor | None) -> int:
    if x is not None and not (x.dtype is torch.float32 and x.is_cpu):
        raise TypeError(f"a float32 layer on the CPU got a {x.dtype} tensor on {x.device}")
    return _pointer(x)


def _image(x: Tensor | None) -> int:
    assert x is None or x.is_contiguous(memory_format=_CHANNELS_LAST)
    return _floats(x)
