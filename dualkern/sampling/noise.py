"""Noise that belongs to an image, whatever batch it is in."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator] | None


def image_generators(seed: int, indices: range, device: torch.device) -> list[torch.Generator]:
    # Counting up from a hash keeps seeds apart, and images distinct even in the 32 bits that
    # a CPU generator reads.
    base = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    return [torch.Generator(device).manual_seed((base + i) % 2**64) for i in indices]


def fill_normal(noise: Tensor, generators: Generators) -> Tensor:
    """Fill a contiguous tensor from one generator, or its first images from one each."""
    if isinstance(generators, Sequence):
        for image, generator in zip(noise, generators, strict=False):
            fill_normal(image, generator)
    elif generators is None or generators.device.type == noise.device.type:
        noise.normal_(generator=generators)
    else:
        noise.copy_(fill_normal(torch.empty_like(noise, device=generators.device), generators))
    return noise
