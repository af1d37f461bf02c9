"""Solvers as tables, and the sampler that runs them."""

from .guidance import guide
from .job import sample_to
from .sampler import Sampler
from .solvers import SOLVERS
from .traces import Trace

__all__ = ["SOLVERS", "Sampler", "Trace", "guide", "sample_to"]
