"""The images and the model that a recipe starts from."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Images
from ..models import Denoiser, load
from ..models.denoiser import output_channels
from ..models.digest import model_digest
from ..models.unet import PRESETS, build_unet, unet_class, unet_config
from ..ranks import Ranks
from ..schedule import Schedule
from ..storage.tensors import tensors_digest
from .recipe import Recipe
from .seeds import Stream, seed_of, seeded

ENCODER = ("conv_in", "time_embedding", "down_blocks", "mid_block")
FIRST_GATE = -4.0  # 98% of the weight on the head that is trained already, and room to move


class Origin(NamedTuple):
    """A network's config, and the model that its first weights come from, if there is one."""

    config: dict[str, Any]
    parent: Denoiser | None
    settings: dict[str, Any]  # the recipe's, with files known by their contents and not their paths


def find_origin(recipe: Recipe) -> Origin:
    parent = load(recipe.init) if recipe.init else None
    if parent is None:
        config = unet_config(recipe.preset)
        if recipe.preset not in PRESETS:
            recipe = replace(recipe, preset=tensors_digest([], json.dumps(config, sort_keys=True)))
    else:
        config = _config_of(parent, recipe)
        recipe = replace(recipe, init=model_digest(parent))
    if config.get("time_embedding_type") == "fourier":
        raise ValueError("a 'fourier' time embedding divides by t = 0; use 'positional'")
    if recipe.dropout is not None:
        config["dropout"] = recipe.dropout
    return Origin(config, parent, recipe.binding())


def open_images(data: Any, recipe: Recipe, origin: Origin, ranks: Ranks) -> Images:
    natural = origin.config.get("sample_size")
    natural = (natural, natural) if isinstance(natural, int) else natural and tuple(natural)
    return Images(
        data,
        recipe.size or (natural if origin.parent else None),
        default_size=natural,
        channels=origin.config["in_channels"] if origin.parent else None,
        labelled=recipe.conditional,
        ranks=ranks,
    )


def new_model(
    recipe: Recipe, origin: Origin, shape: tuple[int, ...], classes: list[str]
) -> Denoiser:
    from ..models.fused import fuse

    channels, *size = shape
    outputs = output_channels(channels, recipe.prediction, recipe.learn_variance)
    null_class = bool(classes and recipe.label_dropout)
    with seeded(seed_of(recipe.seed, Stream.WEIGHTS), torch.device("cpu")):
        unet = build_unet(origin.config, channels, outputs, size, len(classes) + null_class)
    schedule = Schedule.cosine() if recipe.schedule == "cosine" else Schedule.linear()
    if (parent := origin.parent) is not None:
        schedule = parent.schedule
        unet.load_state_dict(_inherited(parent, unet.state_dict(), recipe, classes))
    for name, part in unet.named_children():
        if recipe.freeze_encoder and name in ENCODER:
            part.requires_grad_(False)
    return Denoiser(
        *(fuse(unet).to(memory_format=torch.channels_last), schedule, recipe.prediction, shape),
        clip=1.0,
        classes=classes,
        null_class=null_class,
        learned_variance=recipe.learn_variance,
    )


def _config_of(parent: Denoiser, recipe: Recipe) -> dict[str, Any]:
    net: Any = parent.net
    if not isinstance(net, unet_class()) or net.config.in_channels not in (1, 3):
        raise ValueError(f"init must be a UNet2DModel of grey or RGB images; {recipe.init} is not")
    if net.config.class_embed_type is not None:
        raise ValueError(f"init must take class indices or no condition; {recipe.init} does not")
    if (parent.prediction, recipe.prediction) not in (
        ("epsilon", "dual"),
        (recipe.prediction,) * 2,
    ):
        raise ValueError(
            f"{recipe.init} predicts {parent.prediction}, so prediction must be that too; "
            "only an epsilon model can become a dual one"
        )
    if parent.learned_variance and not recipe.learn_variance:
        raise ValueError(f"{recipe.init} has a learned variance, so the run needs learn_variance")
    if parent.classes and not recipe.conditional:
        raise ValueError(f"{recipe.init} is class-conditional, so the run must be conditional too")
    return {name: value for name, value in net.config.items() if not name.startswith("_")}


def _inherited(
    parent: Denoiser, fresh: dict[str, Tensor], recipe: Recipe, classes: list[str]
) -> dict[str, Tensor]:
    """The parent's weights, with rows added so that the new model begins by doing the same."""
    net: Any = parent.net
    weights = net.state_dict()
    own = output_channels(channels := net.config.in_channels, parent.prediction, False)
    for name, gate, small in (("conv_out.weight", 0.0, 0.0), ("conv_out.bias", FIRST_GATE, -1.0)):
        heads, variance = weights[name][:own], weights[name][own:]
        if parent.prediction != recipe.prediction:
            heads = torch.cat([torch.zeros_like(heads), heads, torch.full_like(heads[:1], gate)])
        if recipe.learn_variance and not parent.learned_variance:
            variance = torch.full_like(heads[:channels], small)
        weights[name] = torch.cat([heads, variance])
    if classes:
        name = "class_embedding.weight"
        old, new = weights.get(name), torch.zeros_like(fresh[name])
        if old is not None:
            new[:] = old[-1] if parent.null_class else old.mean(0)
            for place, source in _same_classes(parent.classes, classes):
                new[place] = old[source]
        weights[name] = new
    return weights


def _same_classes(old: tuple[str, ...], new: list[str]) -> list[tuple[int, int]]:
    """Places of the classes that both have. A diffusers folder only numbers its classes."""
    if old == tuple(map(str, range(len(new)))) and set(old).isdisjoint(new):
        old = tuple(new)
    return [(place, old.index(name)) for place, name in enumerate(new) if name in old]
