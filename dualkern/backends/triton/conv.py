# mypy: disable-error-code="no-untyped-def"
"""Convolution as an implicit matrix product, with its bias, shortcut and residual in one launch.

A program computes a box of samples × rows × columns for a block of output channels. Each step of
its loop multiplies the box, moved by one tap of the filter, with that tap's weights. Images are
channels-last, and pack.py lays out the weights.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layers import Window
from .overlap import follow, overlap_options
from .pack import to_tf32

MOST_SPLIT_TILES = 1024


class ConvCall(NamedTuple):
    """out = (convolution + shortcuts' products + both rows of `bias` + residual)·scale."""

    image: Tensor
    shortcuts: tuple[Tensor, ...]  # up to two images of the output's size, under a 1×1 filter
    weight: Tensor  # outputs × (each tap's channels, then the shortcuts')
    bias: Tensor  # 2 × outputs
    size: int
    window: Window
    residual: Tensor | None
    scale: float
    out: Tensor
    arrivals: Tensor  # from `new_arrivals`: a launch counts in them, and leaves them at zero


class Tiling(NamedTuple):
    pixels: int
    outputs: int
    inputs: int
    splits: int  # programs that share a tile's sum
    warps: int
    stages: int
    tma: bool  # whether Hopper's tensor memory accelerator loads the operands
    swap: bool = False  # computes the transposed product, so the image stays in shared memory


@triton.jit
def box_coordinates(corner, BOX: tl.constexpr):
    i = tl.arange(0, BOX[0] * BOX[1] * BOX[2])
    sample = corner[0] + i // (BOX[1] * BOX[2])
    return sample, corner[1] + i // BOX[2] % BOX[1], corner[2] + i % BOX[2]


@triton.jit
def own_steps(steps, split, SPLITS: tl.constexpr):
    return steps * split // SPLITS, steps * (split + 1) // SPLITS


@triton.jit
def accumulate(
    total, image, weight, sides, channels, corner, padding, filters, split,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, BOX: tl.constexpr, BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr, TMA: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """Adds this program's part of one image's products.

    `filters` is (first row, first column, rows, columns), in the matrix of weights.
    """
    chunks = tl.cdiv(channels, BLOCK_K)
    if not TMA:
        sample, y, x = box_coordinates(corner, BOX)
        y, x = y * STRIDE - padding[0], x * STRIDE - padding[1]
        k = tl.arange(0, BLOCK_K)[None, :]
        n = filters[0] + tl.arange(0, total.shape[0 if SWAP else 1])[:, None]
        pixels = image + (((sample.to(tl.int64) * sides[1] + y) * sides[2] + x) * channels)[:, None]
        rows = weight + n * filters[3] + filters[1]
    first, last = own_steps(SIZE * SIZE * chunks, split, SPLITS)
    for step in range(first, last):
        tap, c = step % (SIZE * SIZE), step // (SIZE * SIZE) * BLOCK_K
        dy, dx = tap // SIZE, tap % SIZE
        if TMA:  # which reads zeros outside the image
            at_y, at_x = corner[1] + dy - padding[0], corner[2] + dx - padding[1]
            a = image.load([corner[0], at_y, at_x, c]).reshape(BOX[0] * BOX[1] * BOX[2], BLOCK_K)
            b = weight.load([filters[0], filters[1] + tap * channels + c])
        else:
            inside = (sample < sides[0]) & (y + dy >= 0) & (y + dy < sides[1])
            inside &= (x + dx >= 0) & (x + dx < sides[2])
            moved, exists = (dy * sides[2] + dx) * channels + c, c + k < channels
            a = tl.load(pixels + (moved + k), mask=inside[:, None] & exists, other=0)
            b = tl.load(rows + (tap * channels + c + k), mask=(n < filters[2]) & exists, other=0)
        if a.dtype == tl.float32:
            a = to_tf32(a)
        total = tl.dot(b, a.T, total) if SWAP else tl.dot(a, b.T, total)
    return total


@triton.jit(do_not_specialize=["batch", "height", "width", "rows", "columns", "padding"])
def convolve(
    image, second, third, weight, bias, residual, out, partials, arrivals,
    batch, height, width, rows, columns, padding,
    channels, second_channels, third_channels, outputs, scale,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, UPSAMPLE: tl.constexpr, BOX: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, TMA: tl.constexpr,
    OVERLAP: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """`rows` and `columns` are the output's, or with UPSAMPLE those of each of its four phases."""
    BLOCK_M: tl.constexpr = BOX[0] * BOX[1] * BOX[2]
    ZOOM: tl.constexpr = 2 if UPSAMPLE else 1
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    blocks = tl.cdiv(outputs, BLOCK_N)
    across, down = tl.cdiv(columns, BOX[2]), tl.cdiv(rows, BOX[1])
    first_output, phase = tile % blocks * BLOCK_N, tile // blocks % (ZOOM * ZOOM)
    box = tile // blocks // (ZOOM * ZOOM)
    corner = box // across // down * BOX[0], box // across % down * BOX[1], box % across * BOX[2]
    taps = SIZE * SIZE * channels
    shortcut = ZOOM * ZOOM * taps
    depth = shortcut + second_channels + third_channels
    if OVERLAP:
        follow()

    n = first_output + tl.arange(0, BLOCK_N)
    shift = tl.load(bias + n, mask=n < outputs) + tl.load(bias + outputs + n, mask=n < outputs)
    shift = tl.where(split == 0, shift, 0.0)  # the sum starts from it, which spares registers
    if SWAP:
        total = tl.broadcast_to(shift[:, None], (BLOCK_N, BLOCK_M))
    else:
        total = tl.broadcast_to(shift[None, :], (BLOCK_M, BLOCK_N))
    total = accumulate(
        total, image, weight, (batch, height, width), channels,
        corner, (padding - phase // 2, padding - phase % 2),
        (first_output, phase * taps, outputs, depth), split,
        SIZE, STRIDE, BOX, BLOCK_K, SPLITS, TMA, SWAP,
    )  # fmt: skip
    if second is not None:
        total = accumulate(
            total, second, weight, (batch, rows, columns), second_channels, corner, (0, 0),
            (first_output, shortcut, outputs, depth), split, 1, 1, BOX, BLOCK_K, SPLITS, TMA, SWAP,
        )  # fmt: skip
    if third is not None:
        total = accumulate(
            total, third, weight, (batch, rows, columns), third_channels, corner, (0, 0),
            (first_output, shortcut + second_channels, outputs, depth), SPLITS - 1 - split,
            1, 1, BOX, BLOCK_K, SPLITS, TMA, SWAP,
        )  # fmt: skip

    if SPLITS > 1:
        # The last program to arrive adds the partial sums, always in the same order.
        within = tl.arange(0, total.shape[0])[:, None] * total.shape[1]
        within += tl.arange(0, total.shape[1])
        slots = partials + tile * (SPLITS * BLOCK_M * BLOCK_N) + within
        tl.store(slots + split * (BLOCK_M * BLOCK_N), total)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        total = tl.load(slots, cache_modifier=".cg")
        for other in tl.static_range(1, SPLITS):
            total += tl.load(slots + other * (BLOCK_M * BLOCK_N), cache_modifier=".cg")

    if SWAP:
        total = total.T
    sample, y, x = box_coordinates(corner, BOX)
    inside = ((sample < batch) & (y < rows) & (x < columns))[:, None] & (n < outputs)
    row = (sample.to(tl.int64) * rows + y) * ZOOM + phase // 2
    at = (((row * columns + x) * ZOOM + phase % 2) * outputs)[:, None] + n
    if residual is not None:
        total += tl.load(residual + at, mask=inside).to(tl.float32)
    tl.store(out + at, total * scale, mask=inside)


def new_arrivals(device: torch.device) -> Tensor:
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)


@cache
def box_of(pixels: int, batch: int, rows: int, columns: int) -> tuple[int, int, int]:
    """The box of this many pixels that covers the images in the fewest tiles, widest first."""
    sides = [1 << shift for shift in reversed(range(pixels.bit_length()))]
    boxes = [(pixels // (h * w), h, w) for w in sides for h in sides if h * w <= pixels]
    boxes = [box for box in boxes if box[1] < 2 * rows and box[2] < 2 * columns]
    return min(boxes, key=lambda box: math.prod(map(triton.cdiv, (batch, rows, columns), box)))


def positions(call: ConvCall) -> tuple[int, int, int]:
    """The samples, rows and columns that the filter moves over."""
    batch, _, rows, columns = (call.image if call.window.upsample else call.out).shape
    return batch, rows, columns


def tile_count(call: ConvCall, pixels: int, outputs: int) -> int:
    sides = positions(call)
    boxes = math.prod(map(triton.cdiv, sides, box_of(pixels, *sides)))
    return boxes * triton.cdiv(len(call.weight), outputs) * (4 if call.window.upsample else 1)


def compile_together(call: ConvCall, tilings: Sequence[Tiling]) -> None:
    """Saves `run` from compiling them one after another. It is left to report any failure."""
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for tiling in tilings:
            programs, arguments, options = _launch_of(call, tiling)
            convolve.warmup(*arguments, grid=(programs,), **options)


def run(call: ConvCall, tiling: Tiling) -> None:
    programs, arguments, options = _launch_of(call, tiling)
    with torch.cuda.device_of(call.out):
        convolve[(programs,)](*arguments, **options)


def _launch_of(call: ConvCall, tiling: Tiling) -> tuple[int, list[Any], dict[str, Any]]:
    image, shortcuts, weight, bias, size, window, residual, scale, out, arrivals = call
    batch, rows, columns = positions(call)
    box = box_of(tiling.pixels, batch, rows, columns)
    programs = tile_count(call, tiling.pixels, tiling.outputs) * tiling.splits
    partials = None
    if tiling.splits > 1:
        partials = bias.new_empty(programs * tiling.pixels * tiling.outputs)

    images: list[Any] = [image, *shortcuts]
    widths, matrix = [x.shape[1] for x in images], weight
    if tiling.tma:
        images = [_descriptor(x, [*box, tiling.inputs]) for x in images]
        matrix = TensorDescriptor.from_tensor(weight, [tiling.outputs, tiling.inputs])
    arguments = [
        *(*images, None, None)[:3],
        *(matrix, bias, residual, out, partials, arrivals),
        *(batch, *image.shape[2:], rows, columns, int(size > 1 and window.pad_before)),
        *(*widths, 0, 0)[:3],
        *(len(weight), float(scale)),
    ]
    options = {
        "SIZE": 2 if window.upsample else size,
        "STRIDE": window.stride,
        "UPSAMPLE": window.upsample,
        "BOX": box,
        "BLOCK_N": tiling.outputs,
        "BLOCK_K": tiling.inputs,
        "SPLITS": tiling.splits,
        "TMA": tiling.tma,
        "SWAP": tiling.swap,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
    return programs, arguments, options | overlap_options(out.device)


def _descriptor(image: Tensor, block: list[int]) -> TensorDescriptor:
    batch, channels, height, width = image.shape
    # Not torch's strides, which may be anything along an axis of size 1.
    strides = [height * width * channels, width * channels, channels, 1]
    return TensorDescriptor(image, [batch, height, width, channels], strides, block)
