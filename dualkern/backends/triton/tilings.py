"""The few tilings that are worth timing for a convolution, by a rough model of its cost."""

import math

import torch

from .conv import MOST_SPLIT_TILES, ConvCall, Tiling, tile_count
from .overlap import from_hopper_on

TRIED = 4
# Pixels, outputs, bytes of a pixel's inputs, warps and stages.
_TILES = (
    (256, 128, 128, 8, 4),
    (128, 128, 128, 4, 3),
    (128, 64, 128, 4, 4),
    (64, 64, 256, 4, 4),
    (32, 64, 256, 4, 4),
    (16, 64, 256, 4, 4),
    (128, 32, 128, 4, 4),
    (128, 16, 128, 4, 4),
    (64, 32, 256, 4, 4),
    (64, 16, 256, 4, 4),
    (16, 16, 512, 4, 4),
)
_SPLITS = 1, 2, 4, 8
# Estimates for one multiprocessor of an H100, in a microsecond. They only rank the tilings.
_BYTES_LOADED, _PRODUCTS_OF_16_BITS = 55e3, 2.8e6
_STEP_US, _TILE_US, _SPLIT_US = 0.1, 1.0, 1.5


def candidates(call: ConvCall) -> list[Tiling]:
    device, itemsize = call.out.device, call.out.itemsize
    processors, shared_memory = _size_of(device)
    widths = [x.shape[1] for x in (call.image, *call.shortcuts)]
    aligned = all(width * itemsize % 16 == 0 for width in widths)
    tma = from_hopper_on(device) and aligned and call.window.stride == 1

    costs: dict[Tiling, float] = {}
    for pixels, outputs, row_bytes, warps, stages in _TILES:
        inputs = min(row_bytes // itemsize, max(16, 1 << (widths[0] - 1).bit_length()))
        stages = min(stages, shared_memory // ((pixels + outputs) * inputs * itemsize))
        tiles = tile_count(call, pixels, outputs)
        for splits in _SPLITS:
            if stages >= 2 and (splits == 1 or tiles * splits <= min(processors, MOST_SPLIT_TILES)):
                tiling = Tiling(
                    pixels,
                    outputs,
                    inputs,
                    splits,
                    warps,
                    stages,
                    tma,
                    tma and outputs >= 64 and itemsize == 2,
                )
                costs[tiling] = math.ceil(tiles * splits / processors) * _microseconds(call, tiling)
    return sorted(costs, key=costs.__getitem__)[:TRIED]


def _microseconds(call: ConvCall, tiling: Tiling) -> float:
    """Of one program that has a multiprocessor to itself."""
    pixels, outputs, inputs, splits, *_ = tiling
    itemsize, taps = call.out.itemsize, 4 if call.window.upsample else call.size**2
    chunks = [math.ceil(x.shape[1] / inputs) for x in (call.image, *call.shortcuts)]
    steps = math.ceil((taps * chunks[0] + sum(chunks[1:])) / splits)
    loading = (pixels + outputs) * inputs * itemsize / _BYTES_LOADED
    multiplying = pixels * outputs * inputs * itemsize / 2 / _PRODUCTS_OF_16_BITS
    joining = _SPLIT_US + splits * pixels * outputs * 4 / _BYTES_LOADED if splits > 1 else 0
    return _TILE_US + steps * max(_STEP_US, loading, multiplying) + joining


def _size_of(device: torch.device) -> tuple[int, int]:
    """Multiprocessors, and a program's shared memory. The interpreter stands for an H100."""
    if device.type != "cuda":
        return 132, 227 * 1024
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, card.shared_memory_per_block_optin
