# mypy: disable-error-code="no-untyped-def"
"""The formulas on one block: the twins of csrc/formulas/. `v` holds a view for each slot."""

import triton
import triton.language as tl

from .access import add_weighted, load, store
from .row import (
    CLIPPED,
    ESTIMATES,
    FROM_HEAD,
    FROM_IMAGE,
    IMAGE,
    NOISE,
    RAW,
    SHARES,
    SIGNAL,
    SPREAD,
)


@triton.jit
def open_gate(logit, row):
    """r and 1 − r, each accurate even where it is tiny."""
    logit = tl.where(row[SIGNAL] == 0, float("inf"), logit)
    odds = tl.exp(-tl.abs(logit))
    larger = 1.0 / (1.0 + odds)
    return tl.where(logit < 0, odds * larger, larger), tl.where(logit < 0, larger, odds * larger)


@triton.jit
def estimate(v, place, row, r, q):
    """x_t, the estimate m, and the two that it blends."""
    x_t = load(v.image, place)
    linear = row[FROM_IMAGE] * x_t + row[FROM_HEAD] * load(v.linear_head, place)
    raw, x0_head = linear, linear
    if v.gate is not None:
        x0_head = load(v.x0_head, place)
        raw = r * x0_head + q * linear
    return x_t, raw, x0_head, linear


@triton.jit
def bounded(x, clip):
    if clip is not None:
        # Comparisons are false for NaN, so it passes through.
        x = tl.where(x > clip, clip, tl.where(x < -clip, -clip, x))
    return x


@triton.jit
def share(v, place, solver_row, AHEAD: tl.constexpr, estimates, pending):
    weights = solver_row + SHARES + AHEAD * ESTIMATES
    total = tl.load(weights) * estimates[0]
    if v.gate is not None:
        total += tl.load(weights + 1) * estimates[1] + tl.load(weights + 2) * estimates[2]
    if pending is not None:
        total += load(pending, place)
    return total


@triton.jit
def step(v, place, row, r, q, clip, solver_row, KEEP: tl.constexpr):
    x_t, raw, x0_head, linear = estimate(v, place, row, r, q)
    clipped = bounded(raw, clip)
    result = row[IMAGE] * x_t + row[CLIPPED] * clipped
    if KEEP:
        result += tl.where(row[RAW] != 0, row[RAW] * raw, 0.0)
    result = add_weighted(result, row[NOISE], v.step_noise, place)
    if solver_row is not None:
        estimates = clipped, bounded(x0_head, clip), bounded(linear, clip)
        result += share(v, place, solver_row, 0, estimates, v.pending_1)
        first = share(v, place, solver_row, 1, estimates, v.pending_2)
        second = share(v, place, solver_row, 2, estimates, v.pending_3)
        third = share(v, place, solver_row, 3, estimates, None)
        tl.debug_barrier()  # another thread may load what this one is about to replace
        store(v.pending_1, place, first)
        store(v.pending_2, place, second)
        store(v.pending_3, place, third)
    store(v.result, place, result)


@triton.jit
def step_backward(v, place, row, r, q, clip):
    """Returns the gradient with respect to r."""
    _, raw, x0_head, linear = estimate(v, place, row, r, q)
    upstream = load(v.result, place)
    slope = row[CLIPPED]
    if clip is not None:
        slope = tl.where(tl.abs(raw) <= clip, slope, 0.0)
    to_estimate = (slope + row[RAW]) * upstream
    store(v.grad_x0_head, place, r * to_estimate)
    store(v.grad_linear_head, place, row[FROM_HEAD] * (q * to_estimate))
    store(v.grad_image, place, row[IMAGE] * upstream + row[FROM_IMAGE] * (q * to_estimate))
    store(v.grad_step_noise, place, row[NOISE] * upstream)
    return to_estimate * (x0_head - linear)


@triton.jit
def errors(v, place, row, r, q):
    """x0, ε, and the errors of x̂, ε̂ and m."""
    x0, noise = load(v.image, place), load(v.noise, place)
    x_error, eps_error = load(v.x0_head, place) - x0, load(v.linear_head, place) - noise
    return x0, noise, x_error, eps_error, r * x_error + q * (row[FROM_HEAD] * eps_error)


@triton.jit
def masked(v, place, x, eps, mu):
    """Selected, not only multiplied: what is masked out may be NaN."""
    if v.mask is not None:
        mask = load(v.mask, place)
        x = tl.where(mask != 0, mask * x, 0.0)
        eps = tl.where(mask != 0, mask * eps, 0.0)
        mu = tl.where(mask != 0, mask * mu, 0.0)
    return x, eps, mu


@triton.jit
def loss(v, place, row, r, q):
    """Returns the three squared errors."""
    x0, noise, x_error, eps_error, blend_error = errors(v, place, row, r, q)
    if v.result is not None:
        x_t = row[SIGNAL] * x0 + row[SPREAD] * noise
        mean = row[IMAGE] * x_t + row[CLIPPED] * (x0 + blend_error)
        store(v.result, place, add_weighted(mean, row[NOISE], v.step_noise, place))
    return masked(v, place, x_error * x_error, eps_error * eps_error, blend_error * blend_error)


@triton.jit
def loss_backward(v, place, row, r, q, slopes):
    """Returns the gradient with respect to r."""
    _, _, x_error, eps_error, blend_error = errors(v, place, row, r, q)
    gap = x_error - row[FROM_HEAD] * eps_error
    to_x, to_eps, pull = masked(
        v, place, slopes[0] * x_error, slopes[1] * eps_error, slopes[2] * blend_error * gap
    )
    to_image, to_noise, to_step_noise = -to_x, -to_eps, tl.zeros_like(to_x)
    if v.result is not None:
        upstream = load(v.result, place)
        to_x_t, to_blend = row[IMAGE] * upstream, row[CLIPPED] * upstream
        pull += to_blend * gap
        to_x += r * to_blend
        to_eps += row[FROM_HEAD] * (q * to_blend)
        to_image += row[SIGNAL] * to_x_t + q * to_blend
        to_noise = row[SPREAD] * to_x_t - to_eps
        to_step_noise = row[NOISE] * upstream
    store(v.grad_x0_head, place, to_x)
    store(v.grad_linear_head, place, to_eps)
    store(v.grad_image, place, to_image)
    store(v.grad_noise, place, to_noise)
    store(v.grad_step_noise, place, to_step_noise)
    return pull
