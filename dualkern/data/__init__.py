"""Images in, pictures out."""

from .arrays import read_images
from .pixels import to_bytes, to_signal

__all__ = ["read_images", "to_bytes", "to_signal"]
