"""Our model folder: unet/, which diffusers opens, and dualkern.json for the rest."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch

from ..schedule import Schedule
from ..storage import read_versioned, require_unused, staged, write_json
from .denoiser import Denoiser
from .unet import read_unet, sample_shape, unet_class

FORMAT_VERSION = 1
MANIFEST = "dualkern.json"
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def save(
    model: Denoiser, folder: str | PathLike[str], training: Mapping[str, Any] | None = None
) -> None:
    """Write a Denoiser around a UNet2DModel to a new folder. `training` is kept as a record."""
    net: Any = model.net
    if not isinstance(net, unet_class()):
        raise TypeError(f"only a UNet2DModel can be saved; got {type(net).__name__}")
    require_unused(Path(folder), "choose another folder")
    manifest = {
        "format_version": FORMAT_VERSION,
        "prediction": model.prediction,
        "shape": model.shape or sample_shape(net),
        "clip": model.clip,
        "classes": model.classes,
        "null_class": model.null_class,
        "training": training,
        "alphas_cumprod": model.schedule.alphas_cumprod.tolist(),
    }
    # Filled in place, since it may be a mount or the working folder; the manifest comes last.
    net.save_config(Path(folder, "unet"))
    replace_weights(model, Path(folder))
    write_json(Path(folder, MANIFEST), manifest)


def replace_weights(model: Denoiser, folder: Path, **metadata: str) -> None:
    net: Any = model.net
    weights = {name: tensor.contiguous() for name, tensor in net.state_dict().items()}
    with staged(folder / WEIGHTS) as draft:
        # save_file would make the file readable by its owner alone.
        draft.write_bytes(safetensors.torch.save(weights, {"format": "pt", **metadata}))


def read_model(folder: Path) -> Denoiser:
    path = folder / MANIFEST
    manifest = read_versioned(path, FORMAT_VERSION)
    if missing := {"alphas_cumprod", "prediction", "shape", "clip"} - manifest.keys():
        raise ValueError(f"{path} lacks {', '.join(sorted(missing))}")
    schedule, unet = Schedule(manifest["alphas_cumprod"]), read_unet(folder / "unet")
    return Denoiser(
        *(unet, schedule, manifest["prediction"], manifest["shape"]),
        clip=manifest["clip"],
        classes=manifest.get("classes", ()),
        null_class=manifest.get("null_class", False),
    )
