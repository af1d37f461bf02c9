"""A step's randomness follows from the seed and the step alone."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..data import to_signal


def draw_batch(
    images: Tensor, batch_size: int, num_timesteps: int, seed: int, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """x0, noise and t. Each epoch visits every image once, and a batch may span epochs."""
    count, device = len(images), images.device
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    chosen = [_order(seed, epoch, count)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    x0 = to_signal(images[torch.from_numpy(np.concatenate(chosen))])

    entropy = np.random.SeedSequence(seed, spawn_key=(1, step)).generate_state(1, np.uint64)
    generator = torch.Generator(device).manual_seed(int(entropy[0]))
    t = torch.randint(num_timesteps, (batch_size,), generator=generator, device=device)
    return x0, torch.empty_like(x0).normal_(generator=generator), t


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, epoch))).permutation(
        count
    )
