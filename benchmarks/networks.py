"""Well-known U-Net shapes with random weights: dualkern bench sample benchmarks/networks.py:NAME"""

from diffusers import UNet2DModel

import dualkern as dk


def _denoiser(size, widths, attention_level, **options):
    kinds = ["Attn" if level == attention_level else "" for level in range(len(widths))]
    unet = UNet2DModel(
        size,
        block_out_channels=widths,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        **options,
    )
    return dk.Denoiser(unet, dk.Schedule.linear(), "epsilon", (3, size, size), clip=1.0)


def ddpm256():
    """The DDPM paper's network for 256² pictures."""
    return _denoiser(256, (128, 128, 256, 256, 512, 512), 4, attention_head_dim=None)


def narrow():
    """Channel counts that fill no vector evenly, and attention with many small heads."""
    options = {"norm_num_groups": 8, "resnet_time_scale_shift": "scale_shift"}
    return _denoiser(48, (40, 88, 120), 1, **options)
