"""Fitting an adapter to a frozen network, and a solver's table to a model."""

from .tuning import tune
from .upgrading import upgrade

__all__ = ["tune", "upgrade"]
