"""The likelihood bound over a data set, as a record and as a plot."""

__lazy_modules__ = ["matplotlib.figure"]

import math
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from ..data import Images, to_signal
from ..data.output import is_picture
from ..models import Denoiser
from ..models.digest import model_digest
from ..sampling.guidance import LABELS
from ..schedule import check_count
from ..storage import staged
from .features import subset
from .likelihood import bits_per_dim, check_bound_settings

FORMAT_VERSION = 1
TERMS = ("total", "prior", "denoising", "reconstruction")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def evaluate_bound(
    model: Denoiser,
    data: str | PathLike[str],
    steps: int | None = None,
    *,
    num: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
) -> dict[str, Any]:
    """`bits_per_dim` on a folder or file of images, or on a fixed random `num` of them.

    A class-conditional model is given their labels. `error` is the standard error of the mean
    over images; `timestep_error` is the part of it that comes from drawing timesteps.
    """
    steps = check_bound_settings(model, steps, seed, batch_size)
    if num is not None:
        check_count(num, "num")
    images = _open(model, data)
    indices = subset(images, num)
    each: dict[str, list[float]] = {name: [] for name in (*TERMS, "error")}
    sums = counts = torch.zeros(len(model.schedule), dtype=torch.float64)
    for start in tqdm(range(0, len(indices), batch_size), "Bound", leave=False, disable=None):
        chosen, labels = indices[start : start + batch_size], images.labels
        cond = {} if labels is None else {LABELS: torch.from_numpy(labels[chosen])}
        bound = bits_per_dim(
            *(model, to_signal(images.read(chosen)), steps),
            seed=seed,
            batch_size=batch_size,
            cond=cond,
            first_index=start,
        )
        if not bound.total.isfinite().all():
            raise FloatingPointError("the bound is not finite; check that the model's outputs are")
        for name, values in each.items():
            values += [] if (term := getattr(bound, name)) is None else term.tolist()
        sums = sums + bound.by_timestep.nansum(0)
        counts = counts + bound.by_timestep.isfinite().sum(0)

    count, errors = len(indices), each.pop("error")
    return {
        "format_version": FORMAT_VERSION,
        **{name: math.fsum(values) / count for name, values in each.items()},
        "error": float(torch.tensor(each["total"]).std()) / count**0.5 if count > 1 else None,
        "timestep_error": math.hypot(*errors) / count if errors else None,
        "model": {"digest": model_digest(model), "steps": steps, "seed": seed},
        "data": {"name": Path(data).name, "holds": images.description, "num": count},
        "by_timestep": [None if math.isnan(x) else x for x in (sums / counts).tolist()],
        "by_image": {"index": indices, **each},
    }


def _open(model: Denoiser, data: str | PathLike[str]) -> Images:
    if model.shape is None or not is_picture(model.shape):
        raise ValueError(
            f"a model of shape {model.shape} takes no pictures; give tensors to bits_per_dim"
        )
    channels, height, width = model.shape
    images = Images(data, (height, width), channels=channels, labelled=bool(model.classes))
    if tuple(images.classes) != model.classes:
        raise ValueError(f"{data} has other classes than the model; give labels to bits_per_dim")
    return images


def plot_bound(results: dict[str, dict[str, Any]], path: str | PathLike[str]) -> None:
    """Each timestep's denoising term, and their running sum, for named results."""
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    for name, result in results.items():
        drawn = {t: x for t, x in enumerate(result["by_timestep"]) if t and x is not None}
        t, terms = torch.tensor(list(drawn)), torch.tensor(list(drawn.values()))
        label = name.encode(errors="replace").decode().replace("$", r"\$")
        left.plot(t, terms, lw=1, label=f"{label}: {result['total']:.2f}")
        # A timestep that was never drawn counts as the next that was.
        summed = (terms * t.diff(prepend=t.new_zeros(1))).cumsum(0)
        right.plot(t, result["reconstruction"] + summed)
    left.set(ylabel="denoising term, bits per dimension", xscale="log", yscale="log")
    right.set(ylabel="reconstruction + the terms up to here", ylim=(0, None))
    left.legend(loc="lower left")
    for axes in (left, right):
        axes.set(xlabel="timestep")
        axes.grid(alpha=0.3)
    with staged(Path(path)) as draft:
        figure.savefig(draft, dpi=110)
