"""Fused kernels for dual-output diffusion. Names load on first use, so importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends import use_backend
    from .bound import posterior
    from .evaluation import Extractor, evaluate, inspect
    from .evaluation.likelihood import bits_per_dim
    from .fitting import tune, upgrade
    from .learned_schedule import LearnedSchedule
    from .models import Denoiser, load, load_tables, save
    from .models.ddpm_names import from_ddpm_state_dict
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
    "LearnedSchedule",
    "Loss",
    "Recipe",
    "Sampler",
    "Schedule",
    "bits_per_dim",
    "ddim_step",
    "dual_loss",
    "dual_step",
    "dual_step_loss",
    "dual_x0",
    "evaluate",
    "from_ddpm_state_dict",
    "fuse",
    "group_norm_silu",
    "guide",
    "inspect",
    "load",
    "load_tables",
    "posterior",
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
    "LearnedSchedule": "learned_schedule",
    "Schedule": "schedule",
    "bits_per_dim": "evaluation.likelihood",
    "from_ddpm_state_dict": "models.ddpm_names",
    "posterior": "bound",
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
