"""The training loop."""

from .loop import Progress, train
from .process import tune_process
from .recipe import Recipe

__all__ = ["Progress", "Recipe", "train", "tune_process"]
