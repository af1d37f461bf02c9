"""diffusers' blocks and U-Net, run through our kernels. Importing this imports diffusers."""

from .ordinary import is_layer
from .swap import fuse, fused_for_now
from .unet import FusedUnet, can_fuse_whole, check_size

__all__ = ["FusedUnet", "can_fuse_whole", "check_size", "fuse", "fused_for_now", "is_layer"]
