"""Checkpoints in the naming of the original DDPM U-Net, as its PyTorch ports write them."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..schedule import Schedule
from .denoiser import Denoiser
from .unet import PRESETS, build_unet, sample_shape

_LANDMARK = "temb.dense.0.weight"
_RENAMED = {
    r"^temb\.dense\.0": "time_embedding.linear_1",
    r"^temb\.dense\.1": "time_embedding.linear_2",
    r"^norm_out": "conv_norm_out",
    r"^mid\.block_1": "mid_block.resnets.0",
    r"^mid\.block_2": "mid_block.resnets.1",
    r"^mid\.attn_1": "mid_block.attentions.0",
    r"\.block\.": ".resnets.",
    r"\.attn\.": ".attentions.",
    r"\.(down|up)sample\.": r".\1samplers.0.",
    r"\.temb_proj\.": ".time_emb_proj.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"\.norm\.": ".group_norm.",
    r"\.([qkv])\.": r".to_\1.",
    r"\.proj_out\.": ".to_out.0.",
    r"^down\.": "down_blocks.",
}


def from_ddpm_state_dict(
    state_dict: Mapping[str, Any],
    schedule: Schedule | None = None,
    prediction: str | None = None,
    size: int | tuple[int, int] | None = None,
    *,
    prefix: str | None = None,
) -> Denoiser:
    """A Denoiser around a UNet2DModel that computes what the original network did.

    The weights say nothing of the rest. By default the schedule is linear over 1,000 steps, the
    model is dual if it has 2C+1 outputs and predicts epsilon otherwise, and `size` is the one at
    which its attention works on 16×16 maps. Where several networks are stored, `prefix` picks
    one; by default it is the one named "ema".
    """
    weights = _one_network(state_dict.get("state_dict", state_dict), prefix)
    try:
        config = _config(weights, size)
    except KeyError as error:
        raise ValueError(f"the state dict lacks {error.args[0]}") from None
    channels, outputs = config["in_channels"], config["out_channels"]
    with torch.random.fork_rng(devices=[]):
        unet = build_unet(config, channels, outputs, config["sample_size"])

    wanted, found = unet.state_dict(), {}
    for name, weight in weights.items():
        new = _new_name(name, len(config["block_out_channels"]))
        weight = weight.flatten(1) if ".to_" in new and weight.ndim == 4 else weight
        if new not in wanted or wanted[new].shape != weight.shape:
            raise ValueError(f"{name}, of shape {tuple(weight.shape)}, fits no DDPM U-Net")
        found[new] = weight
    if missing := wanted.keys() - found.keys():
        raise ValueError(f"the state dict has nothing for {min(missing)}")
    unet.load_state_dict(found)

    prediction = prediction or ("dual" if outputs == 2 * channels + 1 else "epsilon")
    if outputs != (2 * channels + 1 if prediction == "dual" else channels):
        raise ValueError(f"{outputs} outputs for {channels} channels cannot be {prediction!r}")
    unet.to(memory_format=torch.channels_last)
    schedule = schedule or Schedule.linear()
    return Denoiser(unet, schedule, prediction, sample_shape(unet), clip=1.0).eval()


def _one_network(stored: Mapping[str, Any], prefix: str | None) -> dict[str, Tensor]:
    prefixes = [name.removesuffix(_LANDMARK) for name in stored if name.endswith(_LANDMARK)]
    if not prefixes:
        raise ValueError(f"the state dict has no {_LANDMARK}, so it is not a DDPM U-Net's")
    if prefix is None:
        candidates = [found for found in prefixes if "ema" in found] or prefixes
    else:
        candidates = [found for found in prefixes if found.rstrip(".") == prefix.rstrip(".")]
    if len(candidates) != 1:
        raise ValueError(f"prefix must be one of {', '.join(map(repr, prefixes))}; got {prefix!r}")
    layers = re.compile(rf"{re.escape(candidates[0])}((temb|conv_in|down|mid|up|\w+_out)\..*)")
    return {match[1]: stored[name] for name in stored if (match := layers.fullmatch(name))}


def _config(weights: Mapping[str, Tensor], size: int | tuple[int, int] | None) -> dict[str, Any]:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in weights)

    levels = range(max(1, count(r"down\.\d+\.block\.0\.conv1\.weight")))
    attends = [f"down.{level}.attn.0.q.weight" in weights for level in levels]
    if size is None and sum(attends) != 1:
        raise ValueError("the weights do not show the image size: pass size=")
    kinds = ["Attn" if attention else "" for attention in attends]
    return PRESETS["cifar10"] | {
        "sample_size": 16 << attends.index(True) if size is None else size,
        "in_channels": weights["conv_in.weight"].shape[1],
        "out_channels": len(weights["conv_out.weight"]),
        "block_out_channels": [len(weights[f"down.{i}.block.0.conv1.weight"]) for i in levels],
        "layers_per_block": count(r"down\.0\.block\.\d+\.conv1\.weight"),
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
    }


def _new_name(name: str, levels: int) -> str:
    # The original numbers its up blocks by resolution, and diffusers in the order that they run.
    name = re.sub(r"^up\.(\d+)", lambda level: f"up_blocks.{levels - 1 - int(level[1])}", name)
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
