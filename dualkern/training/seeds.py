"""All randomness follows from the seed and the step, so a checkpoint needs no generator's state."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    WEIGHTS = 0
    ORDER = 1
    NOISE = 2
    DROPOUT = 3
    AUGMENTATION = 4


def seed_of(seed: int, stream: Stream, index: int = 0) -> int:
    # Counting up from a hash keeps indices distinct even in the 32 bits that a CPU generator reads.
    base = np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1, np.uint64)[0]
    return (int(base) + index) % 2**64


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the device's default generator, and then gives the caller's state back."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)
