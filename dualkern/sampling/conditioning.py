"""The conditioning of a call: checked, cut into batches, and described for a graph.

Its tensors may lie at any depth in dicts, lists and tuples.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from ..models import Denoiser
from ..ops.checks import number
from .guidance import with_labels

Conditioning = Mapping[str, Any]
_STRUCTURE = "structure"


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
    cond, uncond = with_labels(model, num, cond or {}, (uncond or {}) if guided else None)

    def for_all(name: str, x: Tensor) -> Tensor:
        return x.expand(num, *x.shape[1:]) if len(x) == 1 else x

    return _map_rows(for_all, cond), uncond and _map_rows(for_all, uncond)


def rows_of(cond: Conditioning, rows: Tensor, num: int) -> Conditioning:
    def chosen(name: str, x: Tensor) -> Tensor:
        if len(x) not in (1, num):
            raise ValueError(f"{name} must have 1 or {num} rows; got {len(x)}")
        return x.expand(num, *x.shape[1:])[rows]

    return _map_rows(chosen, cond)


def repeated_rows(cond: Conditioning, num: int) -> Conditioning:
    """`num` rows of each tensor, which starts over when its own run out."""
    return _map_rows(lambda name, x: x[torch.arange(num, device="cpu") % len(x)], cond)


def moved(cond: Conditioning, device: torch.device) -> Conditioning:
    return tree_map_only(Tensor, lambda x: x.to(device), dict(cond))


def _map_rows(function: Callable[[str, Tensor], Tensor], cond: Conditioning) -> Conditioning:
    def has_rows(value: object) -> bool:
        return isinstance(value, Tensor) and value.ndim > 0

    return {name: tree_map_only(has_rows, partial(function, name), x) for name, x in cond.items()}


def flattened(cond: Conditioning) -> Conditioning:
    """With every tensor at the top, where a program gives it a buffer."""
    leaves, structure = tree_flatten(dict(cond))
    return {_STRUCTURE: structure, **{str(index): leaf for index, leaf in enumerate(leaves)}}


def unflattened(flat: Conditioning) -> Conditioning:
    return tree_unflatten([x for name, x in flat.items() if name != _STRUCTURE], flat[_STRUCTURE])


def describe(cond: Conditioning | None) -> Hashable:
    """What a graph has baked in. A value that might change unseen equals nothing."""

    def baked(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype, value.device
        return value if isinstance(value, int | float | str | TreeSpec | None) else object()

    return None if cond is None else tuple((name, baked(x)) for name, x in cond.items())
