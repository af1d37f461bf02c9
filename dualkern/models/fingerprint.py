"""Recognises a model's weights on any device, in any layout, and after a cast to half precision.

A digest can do none of that, and is too slow for every call. A fingerprint is each tensor's norm,
which an edit to a few values moves, and the start of its diagonal, which an edit to all does.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor, nn

from ..ops.context import PLAIN_TENSORS
from ..schedule import Schedule
from .placement import weights_fetched

_VALUES_A_TENSOR = 4
_DTYPES = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
# How far a norm may move when it is summed in another order, and when the weights are rounded.
# Older CPU builds of torch sum in one float32 chain, whose error grows with each value.
_REORDERED, _REORDERED_A_VALUE, _ROUNDED = 1e-4, 2e-10, 2**-7


class Fingerprint:
    def __init__(self, modules: Sequence[nn.Module], schedule: Schedule, prediction: str) -> None:
        self._schedule, self._prediction = schedule, prediction
        with torch.no_grad(), weights_fetched(modules):
            weights = _weights(modules)
            self._shapes = [weight.shape for weight in weights]
            parts = [_measure(list(part)) for _, part in groupby(weights, attrgetter("device"))]
        nothing = torch.empty(0, dtype=torch.float32, device="cpu")
        self._norms = torch.cat([nothing, *(norms for norms, _ in parts)])
        self._values = torch.cat([nothing, *(values for _, values in parts)])

    def recognises(self, later: "Fingerprint") -> bool:
        """Whether `later` is of the same model, which may have been cast since."""
        if (self._shapes, self._prediction) != (later._shapes, later._prediction):
            return False
        if not torch.equal(self._schedule.alphas_cumprod, later._schedule.alphas_cumprod):
            return False
        values, tolerance = self._values, _REORDERED
        if not torch.equal(values, later._values):
            brain, half = values.bfloat16(), values.half()
            casts = values, brain, half, brain.half(), half.bfloat16()
            if not (torch.stack([cast.float() for cast in casts]) == later._values).any(0).all():
                return False
            tolerance = _ROUNDED
        sizes = self._norms.new_tensor([shape.numel() for shape in self._shapes])
        # The floor is for weights so small that float16 rounds them to zero.
        allowed = (tolerance + _REORDERED_A_VALUE * sizes) * (self._norms + 1e-3)
        same = later._norms == self._norms  # a mask's norm may be infinite
        return bool((same | ((later._norms - self._norms).abs() <= allowed)).all())


def _weights(modules: Sequence[nn.Module]) -> list[Tensor]:
    """Quantised weights are left out, so a model that has been quantised is another model."""
    tensors: list[Tensor | None] = []
    for module in modules:
        tensors += module._parameters.values()
        if module._buffers:
            passing = module._non_persistent_buffers_set
            tensors += [x for name, x in module._buffers.items() if name not in passing]
    plain = [x for x in tensors if x is not None and type(x) in PLAIN_TENSORS]
    return [x for x in plain if x.dtype in _DTYPES and not x.is_meta]


def _measure(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A few launches on the weights' device, and one copy to the host."""
    widest = torch.float64 if any(x.dtype is torch.float64 for x in weights) else torch.float32
    diagonals = [
        x.as_strided((min((_VALUES_A_TENSOR, *x.shape)),), (sum(x.stride()),)) for x in weights
    ]
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        norms = torch.stack(torch._foreach_norm(weights, 2, widest))
        both = torch.cat([norms.float(), torch.cat(diagonals).float()]).cpu()
    return both[: len(weights)], both[len(weights) :]
