# mypy: disable-error-code="no-untyped-def"
"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it ends."""

import torch
import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .. import is_nvidia_from

FUSED_MULTIPLY_ADD = {"enable_fp_fusion": True}  # Triton warns unless it is told


def from_hopper_on(device: torch.device) -> bool:
    return is_nvidia_from(device, (9, 0))


def overlap_options(device: torch.device) -> dict[str, bool]:
    """For a kernel that calls `follow` before it reads or writes anything."""
    overlap = (
        {"OVERLAP": True, "launch_pdl": True} if from_hopper_on(device) else {"OVERLAP": False}
    )
    return overlap | FUSED_MULTIPLY_ADD


@triton.jit
def follow():
    """Waits for the previous kernel's results, and lets the next kernel begin its own wait."""
    gdc_wait()
    gdc_launch_dependents()
