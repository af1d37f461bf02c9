"""Reduces any shapes and strides to the five axes that kernels walk."""

from functools import lru_cache
from typing import NamedTuple

import torch

from .call import Call

# These mirror the enums in csrc/call.h.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)
SLOTS = (
    *("x0_head", "linear_head", "gate", "image", "noise", "step_noise", "mask"),
    *("pending_1", "pending_2", "pending_3"),
    *("result", "grad_x0_head", "grad_linear_head", "grad_gate", "grad_image", "grad_noise"),
    "grad_step_noise",
)
_GATE, _IMAGE, _FIRST_GRAD = (SLOTS.index(name) for name in ("gate", "image", "grad_x0_head"))

Signature = tuple[torch.Size, int, bool, tuple[tuple[tuple[int, ...], torch.dtype] | None, ...]]


class View(NamedTuple):
    slot: int
    array: int  # index into Call.arrays; packed heads are three views of one array
    dtype: int
    offset: int
    stride: tuple[int, ...]


class Layout(NamedTuple):
    size: tuple[int, ...]  # batch, channel, depth, height, width
    channels_inner: bool
    views: list[View]


class _Axis(NamedTuple):
    size: int
    strides: list[int]  # one for each view


def signature(call: Call) -> Signature:
    """All that a layout depends on, as a cache key."""
    strides = tuple([None if x is None else (x.stride(), x.dtype) for x in call.arrays])
    return call.inputs.image.shape, call.options.channel_dim, call.options.dual, strides


@lru_cache(maxsize=512)
def layout_of(signature: Signature) -> Layout:
    shape, channel_dim, dual, arrays = signature
    packed = dual and arrays[_GATE] is None
    views = []
    for index, array in enumerate(arrays):
        if array is None:
            continue
        stride, dtype = array
        slots = [index]
        if index in (0, _FIRST_GRAD):
            slots = [index, index + 1, index + 2] if packed else [index + (not dual)]
        for head, slot in enumerate(slots):
            offset = head * shape[channel_dim] * stride[channel_dim]
            views.append(View(slot, index, DTYPES.index(dtype), offset, stride))

    axes = [
        _Axis(size, [view.stride[dim] if size > 1 else 0 for view in views])
        for dim, size in enumerate(shape)
    ]
    unit = _Axis(1, [0] * len(views))
    lead = [view.slot for view in views].index(_IMAGE)
    channel = axes.pop(channel_dim)
    spatial = _merge(axes[1:], lead)
    if not dual:
        # With no gate to share, channels are pixels too, which makes channels-last one dense run.
        flat = _merge([channel, *axes[1:]], lead)
        if len(flat) <= max(len(spatial), 1):
            channel, spatial = unit, flat
    walked = [axes[0], channel, *[unit] * (3 - len(spatial)), *spatial]

    width = walked[-1]
    inner = channel.size > 1 and (width.size == 1 or channel.strides[0] < width.strides[0])
    views = [
        view._replace(stride=tuple(axis.strides[i] for axis in walked))
        for i, view in enumerate(views)
    ]
    return Layout(tuple(axis.size for axis in walked), inner, views)


def _merge(axes: list[_Axis], lead: int) -> list[_Axis]:
    """Order axes as one view has them in memory, and join those that nest in every view."""
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -axis.strides[lead]):
        if merged and merged[-1].strides == [stride * axis.size for stride in axis.strides]:
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size > 1:
            merged.append(axis)
    return merged
