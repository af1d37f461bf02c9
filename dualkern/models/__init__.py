"""Networks with their schedules, and their files."""

from .denoiser import Denoiser
from .files import load_tables, save
from .sources import DEFAULT_MODEL, load

__all__ = ["DEFAULT_MODEL", "Denoiser", "load", "load_tables", "save"]
