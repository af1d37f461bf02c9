"""The conditioning of a call: checked, cut into batches, and described for a graph."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from ..models import Denoiser
from ..ops.checks import number
from .guidance import with_labels

Conditioning = Mapping[str, Any]


def checked_branches(
    model: Denoiser,
    num: int,
    cond: Conditioning | None,
    uncond: Conditioning | None,
    guidance: float,
) -> tuple[Conditioning, Conditioning | None]:
    """The conditioning of each network call in a step; without guidance there is one call."""
    for name, branch in (("cond", cond), ("uncond", uncond)):
        if branch is not None and not isinstance(branch, Mapping):
            raise TypeError(f"{name} must be a dict of tensors; got {type(branch).__name__}")
    guided = number(guidance, "guidance") != 1
    if guided and uncond is None and not model.classes:
        raise ValueError(f"uncond is required with guidance={guidance}; it may be {{}}")
    return with_labels(model, num, cond or {}, (uncond or {}) if guided else None)


def rows_of(cond: Conditioning, rows: Tensor, num: int) -> Conditioning:
    chosen = dict(cond)
    for name, value in cond.items():
        if isinstance(value, Tensor) and value.ndim:
            if len(value) not in (1, num):
                raise ValueError(f"{name} must have 1 or {num} rows; got {len(value)}")
            chosen[name] = value.expand(num, *value.shape[1:])[rows]
    return chosen


def describe(cond: Conditioning | None) -> Hashable:
    """What a graph has baked in. A value that might change unseen equals nothing."""

    def baked(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype, value.device
        return value if isinstance(value, int | float | str | None) else object()

    return None if cond is None else tuple((name, baked(x)) for name, x in cond.items())
