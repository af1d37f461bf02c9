# mypy: disable-error-code="no-untyped-def"
"""GroupNorm with SiLU. Each way is three kernels: sums over tiles, a little work for each group,
and a pass that writes. There are no atomics.

A shape is (pixels, tiles a sample). A vector is (pointer, sample stride, channel stride), or None.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..norm import TABLE_ROWS, NormCall

TILE_ELEMENTS = 4096
ROWS = tl.constexpr(TABLE_ROWS)


@triton.jit
def locate(shape, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr):
    """This program's sample, tile, channels and pixels, and which of those exist."""
    blocks = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    program = tl.program_id(0).to(tl.int64)
    sample, tile = program // blocks // shape[1], program // blocks % shape[1]
    c = program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    p = tile * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    return sample, tile, c, p, (c < CHANNELS) & (p < shape[0])


@triton.jit
def offsets(sample, c, p, pixels, CHANNELS: tl.constexpr, PLANAR: tl.constexpr):
    if PLANAR:
        return (sample * CHANNELS + c) * pixels + p
    else:
        return (sample * pixels + p) * CHANNELS + c


@triton.jit
def load_joined(
    x, second, sample, c, p, pixels, inside,
    FIRST: tl.constexpr, CHANNELS: tl.constexpr, PLANAR: tl.constexpr,
):  # fmt: skip
    at = offsets(sample, c, p, pixels, FIRST, PLANAR)
    values = tl.load(x + at, mask=inside & (c < FIRST), other=0).to(tl.float32)
    if second is not None:
        at = offsets(sample, c - FIRST, p, pixels, CHANNELS - FIRST, PLANAR)
        values += tl.load(second + at, mask=inside & (c >= FIRST), other=0).to(tl.float32)
    return values


@triton.jit
def load_row(table, sample, row, c, CHANNELS: tl.constexpr):
    return tl.load(table + (sample * ROWS + row) * CHANNELS + c, mask=c < CHANNELS, other=0)


@triton.jit
def load_vector(vector, absent, sample, c, inside):
    if vector is None:
        return tl.full(c.shape, absent, tl.float64)
    else:
        at = vector[0] + sample * vector[1] + c * vector[2]
        return tl.load(at, mask=inside, other=0).to(tl.float32).to(tl.float64)


@triton.jit
def norm_tiles(
    x, second, table, upstream, partials, corrections, out, shape,
    FIRST: tl.constexpr, CHANNELS: tl.constexpr, PLANAR: tl.constexpr, SILU: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Writes two sums for each channel to `partials`, or else the result to `out`."""
    sample, tile, c, p, inside = locate(shape, CHANNELS, BLOCK_C, BLOCK_P)
    values = load_joined(x, second, sample, c, p, shape[0], inside, FIRST, CHANNELS, PLANAR)
    at = offsets(sample, c, p, shape[0], CHANNELS, PLANAR)
    if out is None and upstream is None:
        # The moments are taken about a sample's first pixel, and then about the tile's mean.
        origin = tl.zeros((1, 1), tl.int64)
        pivot = load_joined(
            x, second, sample, c, origin, shape[0], c < CHANNELS, FIRST, CHANNELS, PLANAR
        )
        gap = tl.where(inside, values - pivot, 0.0)
        first = tl.sum(gap, 0, keep_dims=True)
        count = tl.minimum(shape[0] - tile * BLOCK_P, BLOCK_P).to(tl.float32)
        gap = tl.where(inside, gap - first / count, 0.0)
        other = tl.sum(gap * gap, 0, keep_dims=True)
    else:
        centered = values - load_row(table, sample, 0, c, CHANNELS)
        slope = load_row(table, sample, 1, c, CHANNELS)
        z = centered * slope + load_row(table, sample, 2, c, CHANNELS)
        gate = tl.sigmoid(z)
        if upstream is None:
            tl.store(out + at, z * gate if SILU else z, mask=inside)
        else:
            pull = tl.load(upstream + at, mask=inside, other=0).to(tl.float32)
            if SILU:
                pull *= gate + gate * z * (1 - gate)
            if out is None:
                first = tl.sum(tl.where(inside, pull, 0.0), 0, keep_dims=True)
                other = tl.sum(tl.where(inside, pull * centered, 0.0), 0, keep_dims=True)
            else:
                flat = load_row(corrections, sample, 0, c, CHANNELS)
                tilt = load_row(corrections, sample, 1, c, CHANNELS)
                tl.store(out + at, pull * slope - (centered * tilt + flat), mask=inside)
    if out is None:
        to = partials + (sample * shape[1] + tile) * 2 * CHANNELS + c
        tl.store(to, first, mask=c < CHANNELS)
        tl.store(to + CHANNELS, other, mask=c < CHANNELS)


@triton.jit
def norm_groups(
    x, second, table, partials, corrections, sums, add, gain, bias, shape, eps,
    FIRST: tl.constexpr, CHANNELS: tl.constexpr, PLANAR: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Gathers a group's sums in float64, into `table`, or else into `corrections` and `sums`."""
    program, groups = tl.program_id(0).to(tl.int64), CHANNELS // WIDTH
    sample, within = program // groups, tl.arange(0, BLOCK_W)[None, :]
    c, inside = program % groups * WIDTH + within, within < WIDTH
    pixels = tl.cast(shape[0], tl.float64)
    first, other = tl.zeros((1, BLOCK_W), tl.float64), tl.zeros((1, BLOCK_W), tl.float64)
    start = 0
    while start < shape[1]:
        tile = start + tl.arange(0, BLOCK_T)[:, None]
        at, there = (
            partials + (sample * shape[1] + tile) * 2 * CHANNELS + c,
            inside & (tile < shape[1]),
        )
        a = tl.load(at, mask=there, other=0).to(tl.float64)
        b = tl.load(at + CHANNELS, mask=there, other=0).to(tl.float64)
        if sums is None:
            count = tl.maximum(tl.minimum(shape[0] - tile.to(tl.int64) * BLOCK_P, BLOCK_P), 1)
            b += a * a / count.to(tl.float64)
        first += tl.sum(a, 0, keep_dims=True)
        other += tl.sum(b, 0, keep_dims=True)
        start += BLOCK_T

    row = sample * ROWS * CHANNELS + c
    if sums is None:
        origin = tl.zeros((1, 1), tl.int64)
        pivot = load_joined(x, second, sample, c, origin, shape[0], inside, FIRST, CHANNELS, PLANAR)
        first, added = first / pixels, load_vector(add, 0, sample, c, inside)
        own = pivot.to(tl.float64) + first
        mean = tl.sum(own + added) / WIDTH
        gap = own + added - mean
        spread = tl.where(inside, other / pixels - first * first + gap * gap, 0.0)
        rstd = 1 / tl.sqrt(tl.abs(tl.sum(spread)) / WIDTH + eps)
        center = own.to(tl.float32)
        level = (center.to(tl.float64) + added - mean) * rstd
        gains = load_vector(gain, 1, sample, c, inside)
        offset = level * gains + load_vector(bias, 0, sample, c, inside)
        tl.store(table + row, center, mask=inside)
        tl.store(table + row + CHANNELS, rstd * gains, mask=inside)
        tl.store(table + row + 2 * CHANNELS, offset, mask=inside)
        tl.store(table + row + 3 * CHANNELS, tl.broadcast_to(rstd, c.shape), mask=inside)
        tl.store(table + row + 4 * CHANNELS, level, mask=inside)
    else:
        slope = tl.load(table + row + CHANNELS, mask=inside, other=0).to(tl.float64)
        rstd = tl.load(table + row + 3 * CHANNELS, mask=inside, other=0).to(tl.float64)
        level = tl.load(table + row + 4 * CHANNELS, mask=inside, other=0).to(tl.float64)
        by_gain = other * rstd + first * level
        moment = tl.sum(slope * by_gain) / (WIDTH * pixels)
        flat = tl.sum(slope * first) / (WIDTH * pixels) + moment * level
        tl.store(corrections + row, flat, mask=inside)
        tl.store(corrections + row + CHANNELS, moment * rstd, mask=inside)
        to, plane = sums + sample * CHANNELS + c, tl.num_programs(0).to(tl.int64) * WIDTH
        tl.store(to, slope * first - pixels * flat, mask=inside)
        tl.store(to + plane, by_gain, mask=inside)
        tl.store(to + 2 * plane, first, mask=inside)


def run(call: NormCall) -> None:
    (x, second, *_), norm, table = (*call.parts, None), call.norm, call.table
    assert x is not None
    batch, _, channels = table.shape
    pixels, width = math.prod(x.shape[2:]), channels // norm.groups
    # Up to 128 bytes of a pixel's channels, or a long run of a plane.
    block_c = min(triton.next_power_of_2(channels), 4 if call.planar else 64)
    block_p = min(triton.next_power_of_2(pixels), TILE_ELEMENTS // block_c)
    block_w = triton.next_power_of_2(width)
    shape = pixels, triton.cdiv(pixels, block_p)
    partials = table.new_empty(batch, shape[1], 2, channels)
    corrections = None if call.upstream is None else torch.empty_like(table)

    layout = {"FIRST": x.shape[1], "CHANNELS": channels, "PLANAR": call.planar, "BLOCK_P": block_p}
    by_tile = {**layout, "SILU": norm.silu, "BLOCK_C": block_c}
    by_group = {**layout, "WIDTH": width, "BLOCK_W": block_w, "BLOCK_T": max(1, 256 // block_w)}
    tiles = norm_tiles[(batch * shape[1] * triton.cdiv(channels, block_c),)]
    with torch.cuda.device_of(x):
        tiles(x, second, table, call.upstream, partials, None, None, shape, **by_tile)
        norm_groups[(batch * norm.groups,)](
            *(x, second, table, partials, corrections, call.sums),
            *(*map(_vector, norm[:3]), shape, norm.eps),
            **by_group,
        )
        tiles(x, second, table, call.upstream, None, corrections, call.out, shape, **by_tile)


def _vector(values: Tensor | None) -> tuple[Tensor, int, int] | None:
    if values is None:
        return None
    return values, values.stride(0) if values.numel() > values.shape[-1] else 0, values.stride(-1)
