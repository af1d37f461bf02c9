"""Fused kernels for dual-output diffusion. Importing this registers the ops with torch."""

__lazy_modules__ = [
    "dualkern.backends",
    "dualkern.bound",
    "dualkern.evaluation",
    "dualkern.evaluation.likelihood",
    "dualkern.fitting",
    "dualkern.learned_schedule",
    "dualkern.models",
    "dualkern.models.ddpm_names",
    "dualkern.models.fused",
    "dualkern.ops",
    "dualkern.sampling",
    "dualkern.schedule",
    "dualkern.training",
]

import sys
from importlib import import_module
from os.path import basename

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

# torch.export.load looks the ops up by name, so they cannot wait for their first use. Only our own
# command puts them off, so that its --help does not wait for torch.
_program = sys.orig_argv[-len(sys.argv) :][:1]  # a script's path, or the name after -m
if "dualkern" not in map(basename, _program):
    import_module(".ops", __name__)
