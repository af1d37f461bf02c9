"""Our model folder: dualkern.json, any tables/, and either unet/, which diffusers opens, or an
adapter and the name of its base."""

__lazy_modules__ = ["dualkern.models.fused.adapter"]

import warnings
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ..schedule import Schedule
from ..storage import blamed_on, new_folder, read_versioned, write_json
from ..storage.tensors import read_into, read_record, write_safetensors, write_tensors
from .denoiser import Denoiser, output_channels
from .digest import model_digest
from .fused.adapter import Upgraded
from .tables import TABLES, read_table, table_paths, write_table
from .unet import read_unet, sample_shape, unet_class

FORMAT_VERSION = 1
MANIFEST = "dualkern.json"
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
ADAPTER, BASE_COPY = "adapter.safetensors", "base"


def can_save(model: Denoiser) -> bool:
    return isinstance(model.net, (unet_class(), Upgraded))


def save(
    model: Denoiser, folder: str | PathLike[str], training: Mapping[str, Any] | None = None
) -> None:
    """Write a UNet2DModel's Denoiser, upgraded or not, and its tables to a new folder.

    `training` is kept as a record.
    """
    if not can_save(model):
        raise TypeError(f"only a UNet2DModel can be saved; got {type(model.net).__name__}")
    with new_folder(Path(folder)) as draft:
        write_model(model, draft, training)


def write_model(model: Denoiser, folder: Path, training: Mapping[str, Any] | None = None) -> None:
    """`folder` is a draft, which nobody reads until it is whole."""
    net: Any = model.net
    upgraded = isinstance(net, Upgraded)
    manifest = {
        "format_version": FORMAT_VERSION,
        "prediction": model.prediction,
        "shape": model.shape or sample_shape(net.unet if upgraded else net),
        "clip": model.clip,
        "classes": model.classes,
        "null_class": model.null_class,
        "learned_variance": model.learned_variance,
        "training": training,
        "alphas_cumprod": model.schedule.alphas_cumprod.tolist(),
    }
    if upgraded:
        del manifest["alphas_cumprod"]  # the base has them
        manifest |= {"base": _base_reference(model, folder), "training": training or net.record}
        write_tensors(
            folder / ADAPTER, net.adapter.state_dict(), {"format_version": FORMAT_VERSION}
        )
    else:
        net.save_config(folder / "unet")
        replace_weights(model, folder)
    for table in model.tables.values():
        write_table(table, folder)
    write_json(folder / MANIFEST, manifest)


def _base_reference(model: Denoiser, folder: Path) -> dict[str, str | None]:
    """A base that is nowhere else, as it is now, is copied into the folder."""
    net: Any = model.net
    base = model.around(net.unet, net.prediction)
    digest = model_digest(base)
    if net.base is not None and net.base["digest"] == digest:
        return net.base
    write_model(base, folder / BASE_COPY)
    return {"source": None, "digest": digest}


def replace_weights(model: Denoiser, folder: Path, **metadata: str) -> None:
    net: Any = model.net
    write_safetensors(folder / WEIGHTS, net.state_dict(), {"format": "pt", **metadata})


def read_model(folder: Path, load_base: Callable[[str | Path], Denoiser]) -> Denoiser:
    path = folder / MANIFEST
    manifest = read_versioned(path, FORMAT_VERSION)
    needed = {"prediction", "shape", "clip", "base" if "base" in manifest else "alphas_cumprod"}
    if missing := needed - manifest.keys():
        raise ValueError(f"{path} lacks {', '.join(sorted(missing))}")
    if "base" in manifest:
        net = _read_upgraded(folder, manifest, load_base)
    else:
        net = read_unet(folder / "unet")
    with blamed_on(path):
        for name in ("null_class", "learned_variance"):
            if manifest.get(name, False) not in (True, False):
                raise ValueError(f"{name} must be true or false; got {manifest[name]!r}")
        model = Denoiser(
            net,
            net.schedule if "base" in manifest else Schedule(manifest["alphas_cumprod"]),
            *(manifest["prediction"], manifest["shape"]),
            clip=manifest["clip"],
            classes=manifest.get("classes", ()),
            null_class=manifest.get("null_class", False),
            learned_variance=manifest.get("learned_variance", False),
        )
        if "base" not in manifest:
            _check_fit(model, net.config)
    return model


def _check_fit(model: Denoiser, config: Any) -> None:
    wanted = output_channels(config.in_channels, model.prediction, model.learned_variance)
    if config.out_channels != wanted:
        raise ValueError(f"it calls for {wanted} outputs, and the U-Net has {config.out_channels}")
    labels = len(model.classes) + model.null_class
    if config.class_embed_type is None and labels > (config.num_class_embeds or 0):
        raise ValueError(f"it has {labels} labels, and the U-Net {config.num_class_embeds or 0}")


def _read_upgraded(
    folder: Path, manifest: dict[str, Any], load_base: Callable[[str | Path], Denoiser]
) -> Any:
    reference = manifest["base"]
    if not isinstance(reference, dict) or reference.keys() != {"source", "digest"}:
        raise ValueError(f"the base in {folder / MANIFEST} must have a source and a digest")
    source = reference["source"] or folder / BASE_COPY
    remedy = f"name the original as the base's source in {folder / MANIFEST}, or upgrade again"
    try:
        base = load_base(source)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{folder} needs its base, but {error}; {remedy}") from error
    if model_digest(base) != reference["digest"]:
        raise ValueError(f"{source} is not the model that {folder} was fitted to; {remedy}")
    net = Upgraded(base.net, base.schedule, base.prediction)
    net.base, net.record = reference if reference["source"] else None, manifest.get("training")
    read_record(folder / ADAPTER, FORMAT_VERSION)
    read_into(folder / ADAPTER, net.adapter.state_dict())
    return net


def load_tables(model: Denoiser, folder: str | PathLike[str]) -> None:
    """Give a model the tables that `tune` wrote to a folder."""
    paths = table_paths(Path(folder))
    if not paths:
        raise FileNotFoundError(f"{folder} has no {TABLES}/; `dualkern tune` writes them")
    digest = model_digest(model)
    for path in paths:
        table = read_table(path)
        if table.model == digest:
            model.tables[len(table.timesteps)] = table
        else:
            warnings.warn(f"{path} was fitted to other weights, so it is not used", stacklevel=2)
