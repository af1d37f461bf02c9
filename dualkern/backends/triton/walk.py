# mypy: disable-error-code="no-untyped-def"
"""The pass over memory. A program takes a tile of one sample's pixels through every channel."""

import triton
import triton.language as tl

from . import formulas
from .access import load, per_sample, store
from .row import CLIPPED, step_row, stored_row


@triton.jit(do_not_specialize=["t_constant", "t_prev_constant", "last", "column"])
def walk(
    v,
    size,
    solver_row,
    levels,
    t,
    t_prev,
    t_constant,
    t_prev_constant,
    last,
    column,
    eta: tl.float64,
    clip,
    weights,
    weight_constants,
    upstream,
    reciprocal_count,
    partials,
    BACKWARD: tl.constexpr,
    NOISY: tl.constexpr,
    KEEP: tl.constexpr,
    ONE_ROW: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
):
    tiles, pixels, height, width = size[0], size[1], size[2], size[3]
    program = tl.program_id(0)
    sample, tile = (program // tiles).to(tl.int64), (program % tiles).to(tl.int64)
    pixel = tile * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :]
    inside = pixel < pixels
    zero = 0 * sample
    if ONE_ROW:
        d, h, w = zero, zero, pixel
    else:
        d, h, w = pixel // width // height, pixel // width % height, pixel % width

    if solver_row is not None:
        row = stored_row(solver_row)
    else:
        now = per_sample(t, zero + t_constant, sample)
        then = per_sample(t_prev, zero + t_prev_constant, sample)
        row = step_row(levels, now, then, last, column, eta, NOISY, KEEP)

    r, q = 0.0, 1.0
    if v.gate is not None:
        r, q = formulas.open_gate(load(v.gate, (sample, zero, d, h, w, inside)), row)
    if v.noise is not None:
        scale = reciprocal_count + 0.0 * row[CLIPPED]  # NaN for a timestep out of range
        mu_scale = row[CLIPPED] * row[CLIPPED]
        weight_x = per_sample(weights[0], weight_constants[0], sample)
        weight_eps = per_sample(weights[1], weight_constants[1], sample)
        weight_mu = per_sample(weights[2], weight_constants[2], sample)
        if BACKWARD:
            total = per_sample(upstream[0], 0.0 * scale, sample)
            slopes = (
                2.0 * scale * per_sample(upstream[1], total * weight_x, sample),
                2.0 * scale * per_sample(upstream[2], total * weight_eps, sample),
                2.0 * scale * per_sample(upstream[3], total * weight_mu, sample) * mu_scale,
            )

    pull = tl.zeros((BLOCK_CHANNELS, BLOCK_PIXELS), tl.float32)
    sum_x, sum_eps, sum_mu = pull, pull, pull
    for first in range(0, CHANNELS, BLOCK_CHANNELS):
        channel = (first + tl.arange(0, BLOCK_CHANNELS)[:, None]).to(tl.int64)
        place = (sample, channel, d, h, w, inside & (channel < CHANNELS))
        if v.noise is None:
            if BACKWARD:
                pull += formulas.step_backward(v, place, row, r, q, clip)
            else:
                formulas.step(v, place, row, r, q, clip, solver_row, KEEP)
        elif BACKWARD:
            pull += formulas.loss_backward(v, place, row, r, q, slopes)
        else:
            x, eps, mu = formulas.loss(v, place, row, r, q)
            sum_x, sum_eps, sum_mu = sum_x + x, sum_eps + eps, sum_mu + mu

    if v.grad_gate is not None:
        pixel_pull = tl.sum(pull, 0, keep_dims=True)
        gradient = tl.where(pixel_pull != 0, r * q * pixel_pull, 0.0)
        store(v.grad_gate, (sample, zero, d, h, w, inside), gradient)
    if partials is not None:
        share_x, share_eps = tl.sum(sum_x) * scale, tl.sum(sum_eps) * scale
        share_mu = tl.sum(sum_mu) * scale * mu_scale
        shares = partials + 4 * program.to(tl.int64)
        tl.store(shares, weight_x * share_x + weight_eps * share_eps + weight_mu * share_mu)
        tl.store(shares + 1, share_x)
        tl.store(shares + 2, share_eps)
        tl.store(shares + 3, share_mu)


@triton.jit(do_not_specialize=["members"])
def add_up(partials, terms, members, BLOCK: tl.constexpr):
    """Adds each group's shares in a fixed order, so the sums need no atomics."""
    group, term = tl.program_id(0).to(tl.int64), tl.arange(0, 4)
    sums = tl.zeros((BLOCK, 4), tl.float64)
    first = 0 * group
    while first < members:
        member = first + tl.arange(0, BLOCK)[:, None]
        shares = partials + 4 * (group * members + member) + term[None, :]
        sums += tl.load(shares, mask=member < members, other=0).to(tl.float64)
        first += BLOCK
    totals = tl.sum(sums, 0)
    for i in tl.static_range(4):
        tl.store(terms[i] + group, tl.sum(tl.where(term == i, totals, 0.0)).to(tl.float32))
