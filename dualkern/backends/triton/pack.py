# mypy: disable-error-code="no-untyped-def"
"""Casts and lays out the filters of a whole network for conv.py, in one launch for each dtype."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layers import Filter
from .overlap import FUSED_MULTIPLY_ADD

BLOCK = 512
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Copy(NamedTuple):
    source: Tensor  # outputs × inputs × size × size
    target: Tensor  # outputs × (each tap's inputs): a part of a matrix, with dense rows
    upsample: bool = False


class Packed(NamedTuple):
    weight: Tensor
    bias: Tensor
    copies: list[Copy]  # what fills them


def depth(inputs: int, size: int, upsample: bool) -> int:
    """Doubling each pixel before a 3×3 filter makes a 2×2 filter for each of four output phases."""
    return inputs * (16 if upsample else size * size)


def packed(
    filters: Sequence[Filter], shortcut: Filter | None, upsample: bool, dtype: torch.dtype
) -> Packed:
    """Room for filters that are joined along their outputs, and for a shortcut beside them."""
    first = filters[0].weight
    starts = [0, *accumulate(len(weight) for weight, _ in filters)]
    own = depth(first.shape[1], filters[0].size, upsample)
    more = 0 if shortcut is None else shortcut.weight.shape[1]
    matrix = first.new_empty((starts[-1], own + more), dtype=dtype)
    biases = first.new_zeros((2, starts[-1]), dtype=torch.float32)

    copies: list[Copy] = []

    def place(filter: Filter, weight: Tensor, bias: Tensor, upsample: bool) -> None:
        source = filter.weight.detach()
        copies.append(
            Copy(source if source.ndim == 4 else source[..., None, None], weight, upsample)
        )
        if filter.bias is not None:
            copies.append(Copy(filter.bias.detach()[None, :, None, None], bias[None]))

    for filter, start, end in zip(filters, starts, starts[1:], strict=False):
        place(filter, matrix[start:end, :own], biases[0, start:end], upsample)
    if shortcut is not None:
        place(shortcut, matrix[:, own:], biases[1], False)
    return Packed(matrix, biases, copies)


@triton.jit
def to_tf32(values):
    """Tensor cores would drop the low bits, where torch's libraries round them."""
    power = (values.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    raised = values + power * 0.00048828125  # by half of the last place that is kept
    return (raised.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def pack_filters(
    table, owners,
    SOURCE: tl.constexpr, TARGET: tl.constexpr, TF32: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK pairs of an output and an input through all their taps."""
    entry = table + 12 * tl.load(owners + tl.program_id(0))
    i = (tl.program_id(0) - tl.load(entry).to(tl.int32)) * BLOCK + tl.arange(0, BLOCK)
    inputs, size = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32)
    n, c = i // inputs, i % inputs
    inside = n < tl.load(entry + 3)
    source = tl.load(entry + 1).to(tl.pointer_type(SOURCE))
    source += n * tl.load(entry + 6) + c * tl.load(entry + 7)
    by_row, by_column = tl.load(entry + 8), tl.load(entry + 9)
    target = tl.load(entry + 2).to(tl.pointer_type(TARGET)) + n * tl.load(entry + 10) + c
    if tl.load(entry + 11) != 0:
        for tap in range(16):
            phase_y, phase_x, total = tap // 8, tap // 4 % 2, tl.zeros((BLOCK,), tl.float32)
            for y in tl.static_range(3):
                for x in tl.static_range(3):
                    # The pixel of the small image that this tap of the 3×3 filter falls on.
                    row, column = (phase_y + y + 1) // 2 - phase_y, (phase_x + x + 1) // 2 - phase_x
                    at, falls = source + y * by_row + x * by_column, 2 * row + column == tap % 4
                    total += tl.load(at, mask=inside & falls, other=0).to(tl.float32)
            tl.store(target + tap * inputs, to_tf32(total) if TF32 else total, mask=inside)
    else:
        for each in range(size * size):
            at = source + each // size * by_row + each % size * by_column
            values = tl.load(at, mask=inside).to(tl.float32)
            tl.store(target + each * inputs, to_tf32(values) if TF32 else values, mask=inside)


class Packer:
    """Each call fills the targets from what their sources hold then."""

    def __init__(self, packs: Iterable[Packed]) -> None:
        self._packs = list(packs)  # keeps alive the memory whose addresses the tables hold
        groups = defaultdict(list)
        for pack in self._packs:
            for copy in pack.copies:
                is_weight = copy.target._base is pack.weight
                tf32 = is_weight and copy.target.dtype is torch.float32
                groups[_DTYPES[copy.source.dtype], _DTYPES[copy.target.dtype], tf32].append(copy)
        self._launches = {kinds: _tables(copies) for kinds, copies in groups.items()}

    def __call__(self) -> None:
        for kinds, (table, owners) in self._launches.items():
            with torch.cuda.device_of(table):
                pack_filters[(len(owners),)](table, owners, *kinds, BLOCK, **FUSED_MULTIPLY_ADD)


def _tables(copies: Sequence[Copy]) -> tuple[Tensor, Tensor]:
    """A row for each copy, and the row that each program serves."""
    rows, owners = [], list[int]()
    for index, (source, target, upsample) in enumerate(copies):
        places = len(owners), source.data_ptr(), target.data_ptr()
        rows.append((*places, *source.shape[:3], *source.stride(), target.stride(0), upsample))
        owners += [index] * triton.cdiv(source.shape[0] * source.shape[1], BLOCK)
    device = copies[0].target.device
    return torch.tensor(rows, device=device), torch.tensor(owners, dtype=torch.int32, device=device)
