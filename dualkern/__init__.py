"""Fused kernels for dual-output diffusion. Names load on first use, so importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends import use_backend
    from .models import Denoiser, load, save
    from .models.fused import fuse
    from .ops import (
        Heads,
        Loss,
        ddim_step,
        dual_loss,
        dual_step,
        dual_step_loss,
        dual_x0,
        group_norm_silu,
        q_sample,
    )
    from .sampling import Sampler
    from .schedule import Schedule
    from .training import Recipe, train

__all__ = [
    "Denoiser",
    "Heads",
    "Loss",
    "Recipe",
    "Sampler",
    "Schedule",
    "ddim_step",
    "dual_loss",
    "dual_step",
    "dual_step_loss",
    "dual_x0",
    "fuse",
    "group_norm_silu",
    "load",
    "q_sample",
    "save",
    "train",
    "use_backend",
]

_OUTSIDE_OPS = {
    "Denoiser": "models",
    "Recipe": "training",
    "Sampler": "sampling",
    "Schedule": "schedule",
    "fuse": "models.fused",
    "load": "models",
    "save": "models",
    "train": "training",
    "use_backend": "backends",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dualkern' has no attribute {name!r}")
    value = getattr(import_module(f".{_OUTSIDE_OPS.get(name, 'ops')}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
