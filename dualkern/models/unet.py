"""diffusers' UNet2DModel: presets, and its files. diffusers is imported only when needed."""

from pathlib import Path
from typing import Any

import torch

from ..storage import read_json

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "block_out_channels": (16, 32, 64),
        "down_block_types": ("DownBlock2D",) * 3,
        "up_block_types": ("UpBlock2D",) * 3,
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 32,
    },
}


def unet_class() -> Any:
    from diffusers import UNet2DModel

    return UNet2DModel


def dual_unet(preset: str, channels: int, height: int, width: int) -> Any:
    if preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {preset!r}")
    config = PRESETS[preset]
    multiple = 2 ** (len(config["block_out_channels"]) - 1)
    if height % multiple or width % multiple:
        raise ValueError(
            f"the {preset} network needs sides that are multiples of {multiple}; "
            f"got {height}×{width}, so choose another size"
        )
    size = height if height == width else (height, width)
    return unet_class()(size, in_channels=channels, out_channels=2 * channels + 1, **config)


def read_unet(folder: Path) -> Any:
    kind = read_json(folder / "config.json").get("_class_name")
    if kind != "UNet2DModel":
        raise ValueError(
            f"{folder} holds a {kind}, and only a UNet2DModel can be loaded; "
            "wrap other networks in dualkern.Denoiser"
        )
    unet, report = unet_class().from_pretrained(
        folder, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"the weights in {folder} lack {sorted(report['missing_keys'])[0]}")
    return unet.to(memory_format=torch.channels_last)


def sample_shape(unet: Any) -> tuple[int, ...] | None:
    size = unet.config.sample_size
    if size is None:
        return None
    return (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))
