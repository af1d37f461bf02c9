"""A scheduler and a pipeline for programs that use diffusers."""

from .pipeline import DualPipeline
from .scheduler import DualScheduler

__all__ = ["DualPipeline", "DualScheduler"]
