"""Fused kernels for dual-output diffusion. Names load on first use, so importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends import use_backend
    from .evaluation import Extractor, evaluate, inspect
    from .fitting import tune, upgrade
    from .models import Denoiser, load, load_tables, save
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
    from .sampling import Sampler, guide, sample_to
    from .schedule import Schedule
    from .training import Recipe, train

__all__ = [
    "Denoiser",
    "Extractor",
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
    "evaluate",
    "fuse",
    "group_norm_silu",
    "guide",
    "inspect",
    "load",
    "load_tables",
    "q_sample",
    "sample_to",
    "save",
    "train",
    "tune",
    "upgrade",
    "use_backend",
]

_OUTSIDE_OPS = {
    **dict.fromkeys(("Denoiser", "load", "load_tables", "save"), "models"),
    **dict.fromkeys(("Sampler", "guide", "sample_to"), "sampling"),
    **dict.fromkeys(("Extractor", "evaluate", "inspect"), "evaluation"),
    **dict.fromkeys(("Recipe", "train"), "training"),
    **dict.fromkeys(("tune", "upgrade"), "fitting"),
    "Schedule": "schedule",
    "fuse": "models.fused",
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
