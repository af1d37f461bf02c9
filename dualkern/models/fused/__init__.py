"""diffusers' blocks and U-Net, run through our kernels. Importing this imports diffusers."""

from .swap import fuse

__all__ = ["fuse"]
