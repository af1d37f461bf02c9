# mypy: disable-error-code="no-untyped-def"
"""Loads and stores of a block of channels × pixels.

A view is (pointer, offset, five strides), or None. A place is (sample, channel, depth, height,
width, inside), all int64 but the last. Triton reads annotations as types, so there are few here.
"""

import triton
import triton.language as tl


@triton.jit
def address(view, place):
    start = view[0] + view[1] + place[0] * view[2] + place[1] * view[3]
    return start + (place[2] * view[4] + place[3] * view[5] + place[4] * view[6])


@triton.jit
def load(view, place):
    return tl.load(address(view, place), mask=place[5], other=0).to(tl.float32)


@triton.jit
def add_weighted(total, weight, view, place):
    """What has no weight is not read: it may hold anything."""
    if view is not None:
        used = tl.broadcast_to(weight, total.shape) != 0
        values = tl.load(address(view, place), mask=place[5] & used, other=0)
        total += weight * values.to(tl.float32)
    return total


@triton.jit
def store(view, place, values):
    if view is not None:
        tl.store(address(view, place), values, mask=place[5])


@triton.jit
def per_sample(values, constant, sample):
    """`values` is (pointer, stride), or None."""
    if values is not None:
        constant += tl.load(values[0] + sample * values[1])
    return constant
