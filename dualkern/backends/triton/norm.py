# mypy: disable-error-code="no-untyped-def"
"""GroupNorm with SiLU, forward and backward. Sums are float32, and there are no atomics.

Where a program's registers hold whole groups, that is one launch. Larger maps take three: sums
over tiles, a little work for each group, and a pass that writes.

A shape is (pixels, tiles a sample). A vector is (pointer, sample stride, channel stride), or None.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..norm import TABLE_ROWS, NormCall
from .overlap import FUSED_MULTIPLY_ADD, follow, overlap_options

TILE_ELEMENTS, MOST_HELD = 4096, 32768  # values in a program
PROGRAMS, SECTOR_BYTES = 128, 32  # a large card's multiprocessors, and its smallest read
ROWS = tl.constexpr(TABLE_ROWS)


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
    if second is None:
        return tl.load(x + at, mask=inside, other=0).to(tl.float32)
    else:
        beyond = offsets(sample, c - FIRST, p, pixels, CHANNELS - FIRST, PLANAR)
        values = tl.load(x + at, mask=inside & (c < FIRST), other=0)
        values = tl.load(second + beyond, mask=inside & (c >= FIRST), other=values)
        return values.to(tl.float32)


@triton.jit
def load_row(table, sample, row, c, exists, CHANNELS: tl.constexpr):
    return tl.load(table + (sample * ROWS + row) * CHANNELS + c, mask=exists, other=0)


@triton.jit
def load_vector(vector, absent, sample, c, exists):
    if vector is None:
        return tl.full(c.shape, absent, tl.float32)
    else:
        at = vector[0] + sample * vector[1] + c * vector[2]
        return tl.load(at, mask=exists, other=0).to(tl.float32)


@triton.jit
def over_pixels(values):
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def centre(values, pivot, inside, count):
    """Each channel's mean, and the values less that. Summing about a pivot keeps the digits."""
    mean = pivot + over_pixels(tl.where(inside, values - pivot, 0.0)) / count
    return mean, tl.where(inside, values - mean, 0.0)


@triton.jit
def group_mean(values, exists, WIDTH: tl.constexpr):
    """Gives each channel the mean over its group. The first channel is a group's first."""
    COUNT: tl.constexpr = values.shape[1]
    values = tl.where(exists, values, 0.0)
    if COUNT < 2 * WIDTH:
        return tl.broadcast_to(tl.sum(values, 1, keep_dims=True), values.shape) / WIDTH
    elif COUNT % WIDTH == 0:
        sums = tl.sum(values.reshape(COUNT // WIDTH, WIDTH), 1, keep_dims=True)
        return tl.broadcast_to(sums, (COUNT // WIDTH, WIDTH)).reshape(1, COUNT) / WIDTH
    else:
        group = tl.arange(0, COUNT) // WIDTH
        return tl.sum(tl.where(group[:, None] == group, values, 0.0), 1)[None, :] / WIDTH


@triton.jit
def describe(
    center, variance, added, gains, biases, eps, table, sample, c, exists,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Fills the table from each channel's moments. Returns its slope and offset."""
    gap = center + added
    gap -= group_mean(gap, exists, WIDTH)
    gap -= group_mean(gap, exists, WIDTH)  # what rounding left of a large mean
    rstd = 1 / tl.sqrt(group_mean(variance + gap * gap, exists, WIDTH) + tl.cast(eps, tl.float32))
    slope, level = rstd * gains, gap * rstd
    offset = level * gains + biases
    row = table + sample * ROWS * CHANNELS + c
    tl.store(row, center, mask=exists)
    tl.store(row + CHANNELS, slope, mask=exists)
    tl.store(row + 2 * CHANNELS, offset, mask=exists)
    tl.store(row + 3 * CHANNELS, rstd, mask=exists)
    tl.store(row + 4 * CHANNELS, level, mask=exists)
    return slope, offset


@triton.jit
def activate(z, SILU: tl.constexpr):
    return z * tl.sigmoid(z) if SILU else z


@triton.jit
def load_pull(upstream, inside, z, SILU: tl.constexpr):
    """The gradient before the activation."""
    pull = tl.load(upstream, mask=inside, other=0).to(tl.float32)
    if SILU:
        gate = tl.sigmoid(z)
        pull = tl.where(inside, pull * (gate + gate * z * (1 - gate)), 0.0)
    return pull


@triton.jit
def correct(
    plain, weighted, pixels, table, sums, batch, sample, c, exists,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Fills `sums`, from each channel's sums of the pull and of pull·(x − center).

    Returns the `flat` and `tilt` of: gradient = pull·slope − ((x − center)·tilt + flat).
    """
    slope = load_row(table, sample, 1, c, exists, CHANNELS)
    rstd = load_row(table, sample, 3, c, exists, CHANNELS)
    level = load_row(table, sample, 4, c, exists, CHANNELS)
    by_gain = weighted * rstd + plain * level
    moment = group_mean(slope * by_gain, exists, WIDTH) / pixels
    flat = group_mean(slope * plain, exists, WIDTH) / pixels + moment * level
    to, plane = sums + sample * CHANNELS + c, tl.cast(batch, tl.int64) * CHANNELS
    tl.store(to, slope * plain - pixels * flat, mask=exists)
    tl.store(to + plane, by_gain, mask=exists)
    tl.store(to + 2 * plane, plain, mask=exists)
    return flat, moment * rstd


@triton.jit(do_not_specialize=["batch"])
def norm_whole(
    x, second, table, upstream, sums, out, add, gain, bias, batch, eps,
    PIXELS: tl.constexpr, FIRST: tl.constexpr, CHANNELS: tl.constexpr, PLANAR: tl.constexpr,
    SILU: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds every pixel of SPAN channels, which are whole groups of one sample."""
    sample = (tl.program_id(0) // (CHANNELS // SPAN)).to(tl.int64)
    within, p = tl.arange(0, BLOCK_C)[None, :], tl.arange(0, BLOCK_P)[:, None]
    c, exists = tl.program_id(0) % (CHANNELS // SPAN) * SPAN + within, within < SPAN
    inside, at = exists & (p < PIXELS), offsets(sample, c, p, PIXELS, CHANNELS, PLANAR)
    if OVERLAP:
        follow()
    values = load_joined(x, second, sample, c, p, PIXELS, inside, FIRST, CHANNELS, PLANAR)
    if upstream is None:
        added, gains = (
            load_vector(add, 0, sample, c, exists),
            load_vector(gain, 1, sample, c, exists),
        )
        biases = load_vector(bias, 0, sample, c, exists)
        origin = tl.zeros((1, 1), tl.int32)
        pivot = load_joined(x, second, sample, c, origin, PIXELS, exists, FIRST, CHANNELS, PLANAR)
        center, centered = centre(values, pivot, p < PIXELS, PIXELS)
        slope, offset = describe(
            center, over_pixels(centered * centered) / PIXELS, added, gains, biases, eps,
            table, sample, c, exists, CHANNELS, WIDTH,
        )  # fmt: skip
        tl.store(out + at, activate(centered * slope + offset, SILU), mask=inside)
    else:
        centered = values - load_row(table, sample, 0, c, exists, CHANNELS)
        slope = load_row(table, sample, 1, c, exists, CHANNELS)
        z = centered * slope + load_row(table, sample, 2, c, exists, CHANNELS)
        pull = load_pull(upstream + at, inside, z, SILU)
        flat, tilt = correct(
            over_pixels(pull), over_pixels(pull * centered), PIXELS,
            table, sums, batch, sample, c, exists, CHANNELS, WIDTH,
        )  # fmt: skip
        tl.store(out + at, pull * slope - (centered * tilt + flat), mask=inside)


@triton.jit
def norm_tiles(
    x, second, table, upstream, partials, corrections, out, shape,
    FIRST: tl.constexpr, CHANNELS: tl.constexpr, PLANAR: tl.constexpr, SILU: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Writes two sums for each channel to `partials`, or else the result to `out`."""
    program, blocks = tl.program_id(0), (CHANNELS + BLOCK_C - 1) // BLOCK_C
    sample, tile = (program // blocks // shape[1]).to(tl.int64), program // blocks % shape[1]
    c = program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    p, exists = tile.to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None], c < CHANNELS
    inside, at = exists & (p < shape[0]), offsets(sample, c, p, shape[0], CHANNELS, PLANAR)
    values = load_joined(x, second, sample, c, p, shape[0], inside, FIRST, CHANNELS, PLANAR)
    if out is None and upstream is None:
        origin = tl.zeros((1, 1), tl.int32)
        pivot = load_joined(x, second, sample, c, origin, shape[0], exists, FIRST, CHANNELS, PLANAR)
        first, centered = centre(values, pivot, inside, tile_pixels(tile, shape[0], BLOCK_P))
        other = over_pixels(centered * centered)
    else:
        centered = values - load_row(table, sample, 0, c, exists, CHANNELS)
        slope = load_row(table, sample, 1, c, exists, CHANNELS)
        z = centered * slope + load_row(table, sample, 2, c, exists, CHANNELS)
        if upstream is None:
            tl.store(out + at, activate(z, SILU), mask=inside)
        else:
            pull = load_pull(upstream + at, inside, z, SILU)
            if out is None:
                first, other = over_pixels(pull), over_pixels(pull * centered)
            else:
                flat = load_row(corrections, sample, 0, c, exists, CHANNELS)
                tilt = load_row(corrections, sample, 1, c, exists, CHANNELS)
                tl.store(out + at, pull * slope - (centered * tilt + flat), mask=inside)
    if out is None:
        to = partials + (sample * shape[1] + tile) * 2 * CHANNELS + c
        tl.store(to, first, mask=exists)
        tl.store(to + CHANNELS, other, mask=exists)


@triton.jit
def tile_pixels(tile, pixels, BLOCK_P: tl.constexpr):
    return tl.maximum(tl.minimum(pixels - tile.to(tl.int64) * BLOCK_P, BLOCK_P), 0).to(tl.float32)


@triton.jit(do_not_specialize=["batch"])
def norm_groups(
    table, partials, corrections, sums, add, gain, bias, shape, batch, eps,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Gathers a group's partial sums into `table`, or else into `corrections` and `sums`."""
    program, groups = tl.program_id(0).to(tl.int64), CHANNELS // WIDTH
    sample, within = program // groups, tl.arange(0, BLOCK_W)[None, :]
    c, exists = program % groups * WIDTH + within, within < WIDTH
    own = partials + sample * shape[1] * 2 * CHANNELS + c
    # Moments are taken about the first tile's mean, so that a large mean cancels exactly.
    pivot = tl.load(own, mask=exists, other=0)
    first, other = (
        tl.zeros((BLOCK_T, BLOCK_W), tl.float32),
        tl.zeros((BLOCK_T, BLOCK_W), tl.float32),
    )
    for start in range(0, shape[1], BLOCK_T):
        tile = start + tl.arange(0, BLOCK_T)[:, None]
        at, there = own + tile.to(tl.int64) * 2 * CHANNELS, exists & (tile < shape[1])
        a, b = tl.load(at, mask=there, other=0), tl.load(at + CHANNELS, mask=there, other=0)
        if sums is None:
            gap = a - pivot
            a = gap * tile_pixels(tile, shape[0], BLOCK_P)
            b += a * gap
        first += a
        other += b

    pixels = tl.cast(shape[0], tl.float32)
    if sums is None:
        drift = over_pixels(first) / pixels
        describe(
            pivot + drift, tl.abs(over_pixels(other) / pixels - drift * drift),
            load_vector(add, 0, sample, c, exists), load_vector(gain, 1, sample, c, exists),
            load_vector(bias, 0, sample, c, exists), eps, table, sample, c, exists, CHANNELS, WIDTH,
        )  # fmt: skip
    else:
        flat, tilt = correct(
            over_pixels(first), over_pixels(other), pixels,
            table, sums, batch, sample, c, exists, CHANNELS, WIDTH,
        )  # fmt: skip
        tl.store(corrections + sample * ROWS * CHANNELS + c, flat, mask=exists)
        tl.store(corrections + (sample * ROWS + 1) * CHANNELS + c, tilt, mask=exists)


class Block(NamedTuple):
    """What a program of `norm_whole` holds."""

    channels: int
    warps: int


def block_for(call: NormCall) -> Block | None:
    """None where whole groups are too large for the registers, or too narrow to read well."""
    x, (batch, _, channels) = call.parts[0], call.table.shape
    pixels = triton.next_power_of_2(math.prod(x.shape[2:]))
    most = MOST_HELD if call.upstream is None else MOST_HELD // 2

    def held(span: int) -> int:
        return pixels * triton.next_power_of_2(span)

    def is_narrow(span: int, least_bytes: int) -> bool:
        return not call.planar and span < channels and span * x.itemsize < least_bytes

    # More groups make longer reads, for as long as there are programs enough to fill the card.
    span = channels // call.norm.groups
    while span < 64 and channels % (2 * span) == 0 and batch * channels >= 2 * span * PROGRAMS:
        if held(2 * span) > (most if is_narrow(span, SECTOR_BYTES) else most // 2):
            break
        span *= 2
    fills_card = batch * channels >= 2 * span * PROGRAMS
    if held(span) > most or (fills_card and is_narrow(span, SECTOR_BYTES // 2)):
        return None
    values_a_thread = 32 if fills_card else 8
    return Block(span, min(16, max(1, held(span) // (32 * values_a_thread))))


def run(call: NormCall) -> None:
    with torch.cuda.device_of(call.table):
        if block := block_for(call):
            run_whole(call, block)
        else:
            run_in_tiles(call)


def run_whole(call: NormCall, block: Block) -> None:
    (x, second, *_), norm = (*call.parts, None), call.norm
    assert x is not None
    batch, _, channels = call.table.shape
    pixels = math.prod(x.shape[2:])
    norm_whole[(batch * channels // block.channels,)](
        *(x, second, call.table, call.upstream, call.sums, call.out),
        *(*map(_vector, norm[:3]), batch, norm.eps),
        *(pixels, x.shape[1], channels, call.planar, norm.silu, channels // norm.groups),
        SPAN=block.channels,
        BLOCK_C=triton.next_power_of_2(block.channels),
        BLOCK_P=triton.next_power_of_2(pixels),
        num_warps=block.warps,
        **overlap_options(x.device),
    )


def run_in_tiles(call: NormCall) -> None:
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

    layout = x.shape[1], channels, call.planar, norm.silu, block_c, block_p
    tiles = norm_tiles[(batch * shape[1] * triton.cdiv(channels, block_c),)]
    tiles(
        x, second, table, call.upstream, partials, None, None, shape, *layout, **FUSED_MULTIPLY_ADD
    )
    norm_groups[(batch * norm.groups,)](
        *(table, partials, corrections, call.sums, *map(_vector, norm[:3]), shape, batch, norm.eps),
        *(channels, width, block_w, max(1, 1024 // block_w), block_p),
        **FUSED_MULTIPLY_ADD,
    )
    tiles(
        x,
        second,
        table,
        call.upstream,
        None,
        corrections,
        call.out,
        shape,
        *layout,
        **FUSED_MULTIPLY_ADD,
    )


def _vector(values: Tensor | None) -> tuple[Tensor, int, int] | None:
    if values is None:
        return None
    return values, values.stride(0) if values.numel() > values.shape[-1] else 0, values.stride(-1)
