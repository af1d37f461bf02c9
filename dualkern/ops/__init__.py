"""The public ops."""

from .checks import Heads
from .losses import Loss, dual_loss, dual_step_loss
from .norm import group_norm_silu
from .steps import ddim_step, dual_step, dual_x0, q_sample

__all__ = [
    "Heads",
    "Loss",
    "ddim_step",
    "dual_loss",
    "dual_step",
    "dual_step_loss",
    "dual_x0",
    "group_norm_silu",
    "q_sample",
]
