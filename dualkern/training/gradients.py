"""The forward and backward passes of a step, on buffers that never move."""

import math
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from .. import graphs
from ..backends import FallbackWarning
from ..ranks import Ranks
from .batches import Batch
from .objective import Trainable
from .recipe import Recipe
from .seeds import seeded

# A CPU takes a batch in turns whose first feature maps have about this many values a thread.
# That is as fast as taking it whole, in a fraction of the memory.
VALUES_A_THREAD = 1 << 21


class Gradients:
    """A call leaves the gradients in the weights' `.grad`, and returns the loss's terms."""

    def __init__(self, objective: Trainable, recipe: Recipe, scale: Tensor, ranks: Ranks) -> None:
        self._objective, self._recipe, self._scale = objective, recipe, scale
        self._device, self._ranks, self._shared = scale.device, ranks, ranks.size > 1
        self._terms = scale.new_zeros(len(objective.terms._fields))
        self._batch: Batch = {}
        self._graph: Any = None
        self._captures = graphs.can_capture(self._device) and not self._shared
        for weight in objective.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        self._module: Any = objective
        if self._shared:
            self._module = DistributedDataParallel(objective, gradient_as_bucket_view=True)
        self._forward = (
            torch.compile(self._module, dynamic=False) if recipe.compile else self._module
        )

    def __call__(self, batch: Batch, seed: int) -> Tensor:
        if not self._batch:
            self._prepare(batch, seed)
        for name, tensor in batch.items():
            self._batch[name].copy_(tensor)
        with seeded(seed, self._device):  # for dropout; a graph reads the seed at each replay
            self._run() if self._graph is None else self._graph.replay()
        if self._shared:
            for sums in (self._terms, *self._objective.tallies()):
                distributed.all_reduce(sums)
        return self._terms / self._ranks.size

    def _prepare(self, batch: Batch, seed: int) -> None:
        for name, tensor in batch.items():
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            self._batch[name] = tensor.clone(memory_format=layout)
        turns = min(self._recipe.accumulate or self._suitable_turns(), len(batch["x0"]))
        pieces = zip(*(tensor.tensor_split(turns) for tensor in self._batch.values()), strict=True)
        self._turns = [dict(zip(batch, piece, strict=True)) for piece in pieces]
        if self._captures:
            try:
                with seeded(seed, self._device):
                    self._graph = graphs.capture(self._run, self._device)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warnings.warn(
                    f"training runs without a CUDA graph: {error}", FallbackWarning, stacklevel=2
                )

    def _suitable_turns(self) -> int:
        if self._device.type != "cpu":
            return 1
        unet: Any = self._objective.model.net
        values = self._batch["x0"][:, 0].numel() * unet.config.block_out_channels[0]
        return math.ceil(values / (VALUES_A_THREAD * torch.get_num_threads()))

    @torch.enable_grad()
    def _run(self) -> None:
        # A graph's own memory never moves, so it can do without zeroing and adding to gradients.
        self._objective.zero_grad(set_to_none=self._captures)
        for sums in (self._terms, *self._objective.tallies()):
            sums.zero_()
        dtype = getattr(torch, self._recipe.precision)
        half = None if dtype is torch.float32 else dtype
        for turn in self._turns:
            share = len(turn["x0"]) / len(self._batch["x0"])
            alone = self._shared and turn is not self._turns[-1]
            with self._module.no_sync() if alone else nullcontext():
                # Autocast's cache would leave a graph reading stale copies of the weights.
                with torch.autocast(self._device.type, half, bool(half), cache_enabled=False):
                    terms = self._forward(**turn)
                terms[0].backward(self._scale * share)
            self._terms.add_(torch.stack(terms).detach(), alpha=share)
        for weight in self._objective.parameters() if self._captures else ():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
