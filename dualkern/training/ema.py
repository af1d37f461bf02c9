import copy

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Ema[Module: nn.Module]:
    """A float32 running average of a module's trainable weights."""

    def __init__(self, module: Module, decay: float, warm_up: bool = True) -> None:
        self.module = copy.deepcopy(module).float().eval()
        self.decay, self.warm_up = decay, warm_up
        self._weights = [x for x in module.parameters() if x.requires_grad]
        self._averages = [x for x in self.module.parameters() if x.requires_grad]
        self.module.requires_grad_(False)

    @torch.no_grad()
    def update(self, earlier_updates: int) -> None:
        # Without the warm-up, a short run would end on little but its initial weights.
        limit = earlier_updates / (earlier_updates + 10) if self.warm_up else 1.0
        average = get_ema_multi_avg_fn(min(self.decay, limit))
        average(self._averages, [weight.float() for weight in self._weights], None)
