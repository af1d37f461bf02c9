"""Images in, pictures out."""

from .images import Images, read_images
from .pixels import to_bytes, to_signal

__all__ = ["Images", "read_images", "to_bytes", "to_signal"]
