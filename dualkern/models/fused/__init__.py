"""diffusers' blocks and U-Net, run through our kernels. Importing this imports diffusers."""

from .ordinary import is_layer
from .swap import fuse, temporary_fusion
from .unet import FusedUnet, can_fuse_whole, check_size

__all__ = ["FusedUnet", "can_fuse_whole", "check_size", "fuse", "is_layer", "temporary_fusion"]
