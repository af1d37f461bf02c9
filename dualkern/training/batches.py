"""Each step's batch: this rank's share of one that is the same for any number of ranks."""

import os
import signal
from collections.abc import Generator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..data import Images, to_signal
from ..data.datasets import seeded_host
from ..ranks import Ranks
from ..sampling.guidance import LABELS
from .recipe import Recipe
from .seeds import Stream, seed_of

Batch = dict[str, Tensor]  # the objective's arguments
WORKER_GRACE_SECONDS = 10


def batches(
    images: Images, recipe: Recipe, timesteps: int, steps: range, device: torch.device, ranks: Ranks
) -> Generator[Batch, None, None]:
    whole = recipe.batch_size
    mine = slice(ranks.rank * whole // ranks.size, (ranks.rank + 1) * whole // ranks.size)
    held = None if images.held is None else images.held.to(device)
    workers = recipe.workers
    if workers is None:  # a CPU's cores are busy enough
        workers = 0 if device.type == "cpu" else min(4, os.cpu_count() or 1)
    workers = workers if held is None else 0
    loader = DataLoader(
        _Steps(images, recipe, mine),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_outlast_a_stop,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or the loader would draw from the caller's
    )
    generator = torch.Generator(device)
    for step, loaded in zip(steps, loader, strict=True):
        loaded = {name: tensor.to(device, non_blocking=True) for name, tensor in loaded.items()}
        x0 = to_signal(loaded["pixels"] if held is None else held[loaded["indices"]])

        generator.manual_seed(seed_of(recipe.seed, Stream.NOISE, step))
        t = torch.randint(timesteps, (whole,), generator=generator, device=device)[mine]
        noise = torch.randn(whole, *images.shape, generator=generator, device=device)[mine]
        flip, forget = torch.rand(2, whole, generator=generator, device=device)[:, mine]
        if recipe.flips:
            x0 = torch.where(flip.view(-1, 1, 1, 1) < 0.5, x0.flip(3), x0)
        batch = {"x0": x0, "noise": noise}
        if recipe.objective == "simple":
            batch["t"] = t
        else:  # The objective turns these into timesteps. Even spacing steadies the bound.
            shift = torch.rand((), generator=generator, device=device)
            batch["quantile"] = ((torch.arange(whole, device=device) / whole + shift) % 1)[mine]
        if images.classes:
            null = len(images.classes)
            batch[LABELS] = loaded["labels"].masked_fill(forget < recipe.label_dropout, null)
        yield batch


class _Steps(Dataset):
    """Item n is what step n reads on the host. An epoch visits each image once."""

    def __init__(self, images: Images, recipe: Recipe, mine: slice) -> None:
        self.images, self.recipe, self.mine = images, recipe, mine

    def __getitem__(self, step: int) -> Batch:
        images, seed, whole = self.images, self.recipe.seed, self.recipe.batch_size
        places = range(step * whole, (step + 1) * whole)[self.mine]
        count = len(images)
        chosen = [int(_order(seed, place // count, count)[place % count]) for place in places]
        loaded = {"indices": torch.tensor(chosen)}
        if images.labels is not None:
            loaded["labels"] = torch.from_numpy(images.labels[chosen])
        if images.held is None:
            with seeded_host(seed_of(seed, Stream.AUGMENTATION, places.start)):
                loaded["pixels"] = images.read(chosen)
        return loaded


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed_of(seed, Stream.ORDER, epoch)).permutation(count)


def _outlast_a_stop(worker: int) -> None:
    """A cluster signals every process. Workers serve the last step first, and then end quietly."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signal.alarm(WORKER_GRACE_SECONDS))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
