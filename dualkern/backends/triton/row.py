# mypy: disable-error-code="no-untyped-def"
"""One sample's coefficients: the twin of dualkern/coefficients.py."""

import triton
import triton.language as tl

from ... import coefficients

SIGNAL, SPREAD, FROM_IMAGE, FROM_HEAD, IMAGE, RAW, CLIPPED, NOISE, SHARES = (
    tl.constexpr(index) for index in range(len(coefficients.Row._fields) + 1)
)
ESTIMATES = tl.constexpr(coefficients.ESTIMATES)
OVER_SIGNAL = tl.constexpr(coefficients.OVER_SIGNAL)
OVER_SPREAD = tl.constexpr(coefficients.OVER_SPREAD)
LEVEL_COLUMNS = tl.constexpr(max(coefficients.COLUMNS.values()) + 2)


@triton.jit
def stored_row(row):
    return (
        tl.load(row + SIGNAL),
        tl.load(row + SPREAD),
        tl.load(row + FROM_IMAGE),
        tl.load(row + FROM_HEAD),
        tl.load(row + IMAGE),
        tl.load(row + RAW),
        tl.load(row + CLIPPED),
        tl.load(row + NOISE),
    )


@triton.jit
def level(levels, t, column, valid):
    return tl.load(levels + (t + 1) * LEVEL_COLUMNS + column, mask=valid, other=float("nan"))


@triton.jit
def step_row(levels, t, t_prev, last, column, eta, NOISY: tl.constexpr, KEEP: tl.constexpr):
    valid = (t >= 0) & (t <= last) & (t_prev >= -1) & (t_prev <= t)
    stays = valid & (t == t_prev)
    signal, next_signal = level(levels, t, SIGNAL, valid), level(levels, t_prev, SIGNAL, valid)
    next_spread = level(levels, t_prev, SPREAD, valid)
    image = tl.where(stays, 1.0, next_spread * level(levels, t, OVER_SPREAD, valid))
    zero = 0.0 * signal
    sigma = zero
    if NOISY:
        root = image * signal * level(levels, t_prev, OVER_SIGNAL, valid)
        snr_ratio = tl.where(stays | (root > 1.0), 1.0, root * root)
        sigma = next_spread * eta * tl.sqrt(1.0 - snr_ratio)
        wide_eta = zero + eta
        image *= tl.sqrt(1.0 - wide_eta * wide_eta + wide_eta * wide_eta * snr_ratio)
    direction = -image * signal
    return (
        signal.to(tl.float32),
        level(levels, t, SPREAD, valid).to(tl.float32),
        level(levels, t, column, valid).to(tl.float32),
        level(levels, t, column + 1, valid).to(tl.float32),
        image.to(tl.float32),
        (direction if KEEP else zero).to(tl.float32),
        (next_signal if KEEP else next_signal + direction).to(tl.float32),
        sigma.to(tl.float32),
    )
