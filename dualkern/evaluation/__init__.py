"""Scores of samples against data, and pictures of what a model does."""

from .extractors import Extractor
from .figures import inspect
from .quality import evaluate

__all__ = ["Extractor", "evaluate", "inspect"]
