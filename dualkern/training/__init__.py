"""The training loop."""

from .loop import Progress, train
from .recipe import Recipe

__all__ = ["Progress", "Recipe", "train"]
