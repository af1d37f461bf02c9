"""Importance sampling of timesteps: each is drawn about as often as its loss is large."""

import numpy as np
import torch
from torch import Tensor, nn

GROUPS, DECAY = 32, 0.9
# The shares of the draws that follow the losses, go to all timesteps alike, and to all groups.
BY_LOSS, BY_TIMESTEP, BY_GROUP = 0.7, 0.2, 0.1


class Importance(nn.Module):
    """Timesteps share statistics in groups. These are finest near 0, where losses differ most.

    `record` adds to `tallies`, and only `update` changes the distribution, once a step is whole.
    """

    groups: Tensor
    sizes: Tensor
    tallies: Tensor
    history: Tensor

    def __init__(self, timesteps: int) -> None:
        super().__init__()
        ends = np.unique(np.geomspace(1, timesteps, GROUPS).round().astype(int))
        sizes = torch.from_numpy(np.diff(ends, prepend=0))
        self.register_buffer("groups", torch.repeat_interleave(sizes), persistent=False)
        self.register_buffer("sizes", sizes.float(), persistent=False)
        # For each group: this step's squared losses and draws; decaying sums of their RMS and of 1.
        self.register_buffer("tallies", torch.zeros(2, len(sizes)), persistent=False)
        self.register_buffer("history", torch.zeros(2, len(sizes)))

    def probabilities(self) -> Tensor:
        losses = self.history[0].double() / self.history[1].clamp(min=1)
        by_loss = losses / (losses * self.sizes).sum().clamp(min=1e-30)
        by_group = 1 / (len(self.sizes) * self.sizes)
        mixed = BY_LOSS * by_loss + BY_TIMESTEP / len(self.groups) + BY_GROUP * by_group
        return (mixed / (mixed * self.sizes).sum())[self.groups]

    def record(self, t: Tensor, losses: Tensor) -> None:
        member = self.groups[t, None] == torch.arange(len(self.sizes), device=t.device)
        squares = torch.where(member, losses.detach().float().square()[:, None], 0)
        self.tallies.add_(torch.stack([squares.sum(0), member.float().sum(0)]))

    def update(self) -> None:
        rms = (self.tallies[0] / self.tallies[1]).sqrt()  # NaN for a group without a draw
        newer = DECAY * self.history + torch.stack([rms, torch.ones_like(rms)])
        self.history.copy_(torch.where(rms.isfinite(), newer, self.history))
