"""Between 8-bit pixels and the [−1, 1] that models work in."""

import torch
from torch import Tensor


def to_signal(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def to_bytes(images: Tensor) -> Tensor:
    if not images.isfinite().all():
        raise ValueError("the images hold NaN or infinity: the model or the solver has diverged")
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
