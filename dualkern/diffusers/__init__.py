"""A scheduler and a pipeline for programs that use diffusers."""

from .scheduler import DualScheduler

__all__ = ["DualScheduler"]
