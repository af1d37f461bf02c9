"""Solvers as tables, and the sampler that runs them."""

from .guidance import guide
from .sampler import Sampler
from .solvers import SOLVERS

__all__ = ["SOLVERS", "Sampler", "guide"]
