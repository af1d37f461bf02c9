"""Turns a call into the Triton kernels' arguments."""

import math
from collections import namedtuple
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import knobs  # a Triton too old to have them fails to import, and so counts as absent

from ..call import Call, Launch
from ..layout import SLOTS, Signature, layout_of, signature
from .overlap import FUSED_MULTIPLY_ADD
from .walk import add_up, walk

INTERPRETED = knobs.runtime.interpret
# Fixed, since autotuning would rerun kernels on the caller's buffers, and synchronise.
BLOCK_ELEMENTS, MAX_BLOCK_CHANNELS = 1024, 64

# Triton 3.6 gets the type of a nested tuple right only if its last member is a constant.
Views = namedtuple("Views", [*SLOTS, "end"], defaults=[None])  # type: ignore[misc]


class Plan(NamedTuple):
    views: list[tuple[int, tuple[int, ...]] | None]  # by slot: an array, its offset and strides
    size: tuple[int, int, int, int]  # tiles a sample, pixels a sample, height, width
    constants: dict[str, int]


def obstacle(device: torch.device) -> str:
    if INTERPRETED:
        return ""
    if device.type != "cuda":
        return f"it takes cuda tensors, not {device.type} ones, unless TRITON_INTERPRET=1"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's C helper
    except Exception as error:
        return f"Triton cannot start: {error}"
    return ""


@lru_cache(maxsize=512)
def _plan(signature: Signature) -> Plan:
    layout = layout_of(signature)
    _, channels, depth, height, width = layout.size
    views = {view.slot: (view.array, (view.offset, *view.stride)) for view in layout.views}
    block_channels = 1
    if layout.channels_inner:
        block_channels = min(triton.next_power_of_2(channels), MAX_BLOCK_CHANNELS)
    pixels, block_pixels = depth * height * width, BLOCK_ELEMENTS // block_channels
    constants = {
        "ONE_ROW": pixels == width,
        "CHANNELS": channels,
        "BLOCK_CHANNELS": block_channels,
        "BLOCK_PIXELS": block_pixels,
    }
    size = triton.cdiv(pixels, block_pixels), pixels, height, width
    return Plan([views.get(slot) for slot in range(len(SLOTS))], size, constants)


def prepare(call: Call) -> Launch:
    return partial(_launch, _plan(signature(call)))


def _launch(plan: Plan, call: Call) -> None:
    inputs, options, arrays = call.inputs, call.options, call.arrays
    image = inputs.image
    programs = image.shape[0] * plan.size[0]
    sums = inputs.noise is not None and not call.grads
    partials = image.new_empty(4 * programs, dtype=torch.float32) if sums else None
    with torch.cuda.device_of(image):
        walk[(programs,)](
            Views(*[view and (arrays[view[0]], *view[1]) for view in plan.views]),
            *(plan.size, call.row, inputs.levels),
            *(_per_sample(inputs.t), _per_sample(inputs.t_prev)),
            *(options.t_constant, options.t_prev_constant, options.last_timestep, options.column),
            *(options.eta, options.clip or None),
            *(tuple(map(_per_sample, inputs.weights)), options.weights),
            tuple(map(_per_sample, call.terms)) if call.grads and call.terms else None,
            1 / math.prod(image.shape[options.per_sample :]),
            partials,
            BACKWARD=bool(call.grads),
            NOISY=options.eta > 0,
            KEEP=options.keep,
            **plan.constants,
            **FUSED_MULTIPLY_ADD,
        )
        if sums:
            groups = image.shape[0] if options.per_sample else 1
            add_up[(groups,)](
                partials, tuple(call.terms), programs // groups, BLOCK=512, **FUSED_MULTIPLY_ADD
            )


def _per_sample(values: Tensor | None) -> Any:
    return None if values is None else (values, values.stride(0) if values.ndim else 0)
