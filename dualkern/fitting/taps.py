"""What an adapter reads of its frozen U-Net, computed once and fitted on many times."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..models.fused import FusedUnet
from ..models.fused.adapter import Upgraded
from ..models.fused.engines import engine_for
from ..ops.norm import normalize

POOL_BYTES = 2**30  # held at a time


class Tapped(NamedTuple):
    x_t: Tensor
    t: Tensor
    out: Tensor
    fine: Tensor
    coarse: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Tapped"]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def rows(self, rows: Tensor) -> "Tapped":
        return Tapped(*(x[rows] for x in self))

    def heads(self, net: Upgraded) -> Tensor:
        """Without a learned variance. `net` may have another adapter than the one tapped."""
        x_t, t, out, fine, coarse = self
        added = net.adapter(engine_for(x_t), fine.float(), coarse.float(), net.time_terms(t))
        return net.heads(x_t, t, out, added)[:, : 2 * x_t.shape[1] + 1]


class Tapper:
    def __init__(self, net: Upgraded) -> None:
        self._fused = FusedUnet(net, range(net.schedule.last_timestep(net.prediction), -1, -1))
        with torch.no_grad():
            self._fused.begin()

    @torch.no_grad()
    def __call__(self, x_t: Tensor, t: Tensor, class_labels: Tensor | None = None) -> Tapped:
        parts = []
        for x, times, taps in self._fused.turns(x_t, t, class_labels):
            pairs = zip((taps.fine, taps.coarse), self._fused.net.norms(), strict=True)
            # Normalised first, so that bfloat16 is precise enough.
            maps = (normalize([tap], norm).bfloat16() for tap, norm in pairs)
            parts.append(Tapped(x, times, taps.out.clone(), *maps))
        return Tapped.joined(parts)
