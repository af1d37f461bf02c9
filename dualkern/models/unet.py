"""diffusers' UNet2DModel: presets, and its files. diffusers is imported only when needed."""

__lazy_modules__ = ["diffusers", "diffusers.utils"]

from collections.abc import Mapping, Sequence
from functools import cache
from inspect import signature
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import torch
from diffusers import UNet2DModel
from diffusers.utils import logging

from ..storage import blamed_on, read_json
from .quiet import errors_only
from .weights import checked_variant

_DDPM = {  # where Ho et al.'s network departs from diffusers' defaults
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_eps": 1e-6,
    "dropout": 0.1,
}


def _levels(size: int, widths: tuple[int, ...], attention_at: tuple[int, ...]) -> dict[str, Any]:
    kinds = ["Attn" if size >> level in attention_at else "" for level in range(len(widths))]
    return {
        "sample_size": size,
        "block_out_channels": widths,
        "down_block_types": tuple(f"{kind}DownBlock2D" for kind in kinds),
        "up_block_types": tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
    }


# Arguments of UNet2DModel. "sample_size" is the image size that each was designed for.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        **_levels(32, (16, 32, 64), ()),
        **{"layers_per_block": 1, "norm_num_groups": 8, "attention_head_dim": 32},
    },
    "cifar10": _levels(32, (128, 256, 256, 256), (16,)) | _DDPM,
    "faces64": _levels(64, (128, 256, 256, 256, 512), (16,)) | _DDPM,
    "imagenet128": {
        **_levels(128, (256, 256, 512, 768, 1024), (32, 16, 8)),
        **{"downsample_type": "resnet", "upsample_type": "resnet"},
        **{"resnet_time_scale_shift": "scale_shift", "attention_head_dim": 64},
    },
}


def unet_class() -> Any:
    """Call this outside `blamed_on`, or a failure to import diffusers is blamed on a file."""
    return UNet2DModel


def unet_config(source: str | PathLike[str]) -> dict[str, Any]:
    """A preset, or a diffusers config: the file, its folder, or the folder above unet/."""
    if isinstance(source, str) and source in PRESETS:
        return dict(PRESETS[source])
    places = (Path(source, name) for name in ("", "unet/config.json", "config.json"))
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise ValueError(
            f"preset must be {', '.join(PRESETS)} or a diffusers config.json; got '{source}'"
        )
    config = read_json(path)
    if (kind := config.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise ValueError(f"{path} describes a {kind}; expected a UNet2DModel")
    config = {name: value for name, value in config.items() if not name.startswith("_")}
    if unknown := config.keys() - signature(unet_class().__init__).parameters.keys():
        raise ValueError(f"{path} sets {', '.join(sorted(unknown))}, which UNet2DModel lacks")
    with blamed_on(path, "mend it"):
        _check_types(config)
    return config


def build_unet(
    source: str | PathLike[str] | Mapping[str, Any],
    in_channels: int,
    out_channels: int,
    size: int | Sequence[int] | None = None,
    classes: int = 0,
) -> Any:
    """A new network from a config or its source, with an embedding for `classes` labels."""
    config = dict(source) if isinstance(source, Mapping) else unet_config(source)
    config |= {"in_channels": in_channels, "out_channels": out_channels}
    config |= {"num_class_embeds": classes or None, "class_embed_type": None}
    if size is not None:
        height, width = (size, size) if isinstance(size, int) else size
        config["sample_size"] = height if height == width else (height, width)
    network = unet_class()
    with blamed_on("the network's config", "compare it with diffusers' UNet2DModel"):
        _check_types(config)
        unet = network(**config)
    if shape := sample_shape(unet):
        check_sides(unet, *shape[1:])
    return unet


def check_sides(unet: Any, height: int, width: int) -> None:
    multiple = 2 ** (len(unet.down_blocks) - 1)
    if height % multiple or width % multiple or not height * width:
        raise ValueError(
            f"this network needs sides that are multiples of {multiple}; "
            f"got {height}×{width}, so choose another size"
        )


def read_unet(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    if (kind := config.get("_class_name")) != "UNet2DModel":
        raise ValueError(
            f"{folder} holds a {kind}, and only a UNet2DModel can be loaded; "
            "wrap other networks in dualkern.Denoiser"
        )
    reader, variant = _reader(unet_class()), checked_variant(folder)
    with errors_only(logging), blamed_on(folder / "config.json"):
        _check_types(config)
        unet, report = reader.from_pretrained(
            folder,
            variant=variant,
            use_safetensors=True,
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
        for kind, verb in (("missing_keys", "lack"), ("unexpected_keys", "also hold")):
            if report[kind]:
                raise ValueError(f"the weights {verb} {min(report[kind])}")
    unet.register_to_config(_name_or_path=folder.name)
    return unet.to(memory_format=torch.channels_last)


@cache
def _reader(network: Any) -> Any:
    class Reader(network):
        """Builds a plain UNet2DModel, from a config that may have a byte order mark."""

        from_config = network.from_config
        _dict_from_json_file = staticmethod(lambda path: read_json(Path(path)))

    return Reader


def _check_types(config: Mapping[str, Any]) -> None:
    """diffusers would take these as they come, and fail later without naming them."""
    allowed: type
    for name, parameter in signature(unet_class().__init__).parameters.items():
        kinds = {parameter.annotation, *get_args(parameter.annotation)}
        if bool in kinds:
            allowed, wanted = Integral, "true or false"
        elif float in kinds or name == "freq_shift":  # which diffusers declares too narrowly
            allowed, wanted = Real, "a number, without quotes"
        elif int in kinds:
            allowed, wanted = Integral, "a whole number, without quotes or a decimal point"
        else:
            continue
        value: Any = config.get(name)
        many = isinstance(value, list | tuple) and "tuple" in str(parameter.annotation).lower()
        for item in value if many else [value]:
            if item is not None and not isinstance(item, allowed):
                subject = f"each of {name}" if many else name
                raise ValueError(f"{subject} must be {wanted}; got {item!r}")


def sample_shape(unet: Any) -> tuple[int, ...] | None:
    size = unet.config.sample_size
    if size is None:
        return None
    return (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))
