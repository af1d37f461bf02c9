import copy

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..models import Denoiser


class Ema:
    """A float32 running average of a model's weights."""

    def __init__(self, model: Denoiser, decay: float, warm_up: bool = True) -> None:
        self.model = copy.deepcopy(model).float().eval().requires_grad_(False)
        self.decay, self.warm_up, self.updates = decay, warm_up, 0
        self._averages, self._weights = list(self.model.parameters()), list(model.parameters())

    @torch.no_grad()
    def update(self) -> None:
        # Without the warm-up, a short run would end on little but its initial weights.
        limit = self.updates / (self.updates + 10) if self.warm_up else 1.0
        average = get_ema_multi_avg_fn(min(self.decay, limit))
        average(self._averages, [weight.float() for weight in self._weights], None)
        self.updates += 1
