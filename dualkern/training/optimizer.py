"""Adam, with unscaling, clipping and the skipping of bad steps in its one pass over the weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

FIRST_SCALE, GROW_EVERY = 2.0**16, 2000  # torch.amp.GradScaler's


class Optimizer:
    """Decides everything on the device, so a step never waits for it.

    With `scales_loss`, for float16, gradients must be those of the loss times `loss_scale`.
    """

    def __init__(self, module: nn.Module, clip: float, scales_loss: bool) -> None:
        named = {name: x for name, x in module.named_parameters() if x.requires_grad}
        self._names, self._weights = list(named), list[Tensor](named.values())
        self._clip, self._scales_loss = clip, scales_loss
        zero = torch.zeros((), device=self._weights[0].device)
        self._kept = {
            "mean": [torch.zeros_like(x) for x in self._weights],
            "square": [torch.zeros_like(x) for x in self._weights],
            "count": [zero.clone() for _ in self._weights],
        }
        self.loss_scale = zero + (FIRST_SCALE if scales_loss else 1)
        self.taken_in_a_row, self.skipped_in_a_row = zero.long(), zero.long()
        # A run of overflows is how float16 finds its scale: 16 halvings bring that to 1.
        self.patience = 20 if scales_loss else 3

    def state(self) -> dict[str, Tensor]:
        scalars = ("loss_scale", "taken_in_a_row", "skipped_in_a_row")
        return {name: getattr(self, name) for name in scalars} | {
            f"{kind}.{name}": tensor
            for kind, tensors in self._kept.items()
            for name, tensor in zip(self._names, tensors, strict=True)
        }

    @torch.no_grad()
    def step(self, learning_rate: float) -> Tensor:
        """Returns the gradient's norm. If that is not finite, the weights stay as they were."""
        gradients: list[Any] = [weight.grad for weight in self._weights]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale
        bad = ~norm.isfinite()
        mean, square, count = self._kept.values()
        adam(
            *(self._weights, gradients, mean, square, [], count),
            fused=True,
            grad_scale=self.loss_scale * (norm / self._clip).clamp(min=1),
            found_inf=bad.float(),
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        self.skipped_in_a_row.add_(1).mul_(bad)
        self.taken_in_a_row.add_(1).mul_(~bad)
        if self._scales_loss:
            grows = self.taken_in_a_row % GROW_EVERY == 0
            self.loss_scale.mul_(torch.where(bad, 0.5, torch.where(grows, 2.0, 1.0)))
        return norm
