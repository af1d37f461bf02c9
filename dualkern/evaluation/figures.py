"""The paper's figures, for any model."""

__lazy_modules__ = ["matplotlib.figure"]

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..data.output import is_picture, to_arrays
from ..models import Denoiser
from ..schedule import check_count
from ..storage import new_folder, staged, write_json
from .behaviour import Behaviour, observe

FORMAT_VERSION = 1
SHOWN_RUNS, SHOWN_STEPS, SINGLE_PIXELS = 3, 10, 8


def inspect(
    model: Denoiser,
    out: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    num: int = 16,
    steps: int = 20,
    seed: int = 0,
    title: str = "",
) -> list[Path]:
    """Draw `num` DDIM runs into a new folder, and return the files.

    Errors are taken on `data`, or else on the runs' results. A single-output model gets no figure
    of the gate, and one whose samples are not pictures gets no maps or strips.
    """
    check_count(num, "num")
    check_count(steps, "steps", least=2, most=len(model.schedule))
    check_count(seed, "seed", least=0)
    with new_folder(Path(out)) as draft:
        seen = observe(model, data, num, steps, seed)
        figures = _figures(model, seen)
        for name, figure in figures.items():
            figure.suptitle(title.encode(errors="replace").decode(), parse_math=False)
            with staged(draft / f"{name}.png") as file:
                figure.savefig(file, dpi=110)
        numbers = {"format_version": FORMAT_VERSION, "num": num, **seen.summary()}
        write_json(draft / "numbers.json", numbers)
    return [*(Path(out, f"{name}.png") for name in figures), Path(out, "numbers.json")]


def _figures(model: Denoiser, seen: Behaviour) -> dict[str, Figure]:
    summary, gates = seen.summary(), seen.run.gates
    pictures = model.shape is not None and is_picture(model.shape) and model.channel_dim in (1, -3)

    figures = {"errors": _errors(summary), "estimates": _moments(summary)}
    if gates is not None:
        figures["gate"] = _gate(seen.timesteps, gates)
    if gates is not None and pictures:
        figures["gate-maps"] = _gate_maps(seen, gates)
    if pictures:
        figures["strips"] = _strips(seen)
    return figures


def _figure(rows: int, columns: int, size: tuple[float, float]) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _over_time(axes: Any, label: str) -> None:
    axes.set(xlabel="timestep (sampling runs left to right)", ylabel=label)
    axes.invert_xaxis()
    axes.grid(alpha=0.3)
    axes.legend()


def _curves(axes: Any, summary: dict[str, Any], key: str, label: str) -> None:
    for name, values in reversed(summary[key].items()):
        style = "k--" if name == "blend" else "-"
        axes.plot(summary["timesteps"], values, style, label=name)
    _over_time(axes, label)


def _errors(summary: dict[str, Any]) -> Figure:
    figure, ((axes,),) = _figure(1, 1, (6, 4))
    _curves(axes, summary, "error", f"squared error of x0, on {summary['errors_on']}")
    axes.set_yscale("log")
    return figure


def _moments(summary: dict[str, Any]) -> Figure:
    figure, ((left, right),) = _figure(1, 2, (10, 4))
    _curves(left, summary, "mean", "mean of the estimate of x0")
    _curves(right, summary, "variance", "its variance within a sample")
    return figure


def _gate(timesteps: list[int], gates: Tensor) -> Figure:
    figure, ((axes,),) = _figure(1, 1, (6, 4))
    pixels = gates.flatten(1)
    chosen = torch.linspace(0, pixels.shape[1] - 1, SINGLE_PIXELS + 2)[1:-1].long()
    axes.fill_between(timesteps, *pixels.aminmax(dim=1), alpha=0.2, label="range")
    axes.plot(timesteps, pixels[:, chosen], color="grey", lw=0.6)[0].set_label("single pixels")
    axes.plot(timesteps, pixels.mean(1), lw=2.5, label="mean")
    axes.set_ylim(-0.02, 1.02)
    _over_time(axes, "gate: the weight of the x0 head")
    return figure


def _sheet(rows: list[tuple[str, Tensor]], timesteps: list[int]) -> tuple[Figure, Any]:
    """A row of pictures for each named steps × C × H × W tensor, and the last gate drawn."""
    steps = torch.linspace(0, len(timesteps) - 1, min(SHOWN_STEPS, len(timesteps))).round().long()
    figure, grid = _figure(len(rows), len(steps), (len(steps) + 1.4, len(rows) + 0.7))
    scale = None
    for (name, images), line in zip(rows, grid, strict=True):
        for image, axes in zip(images[steps], line, strict=True):
            if name == "gate":
                scale = axes.imshow(image[0], vmin=0, vmax=1)
            else:
                axes.imshow(to_arrays(image[None])[0], cmap="gray", vmin=0, vmax=255)
            axes.set(xticks=[], yticks=[])
        line[0].set_ylabel(name, fontsize=9)
    for step, axes in zip(steps, grid[0], strict=True):
        axes.set_title(f"t = {timesteps[step]}", fontsize=9)
    return figure, scale


def _gate_maps(seen: Behaviour, gates: Tensor) -> Figure:
    pairs = zip(seen.run.estimates[:, 0, :SHOWN_RUNS].unbind(1), gates.unbind(1), strict=False)
    rows = [row for blend, gate in pairs for row in (("blend", blend), ("gate", gate))]
    figure, scale = _sheet(rows, seen.timesteps)
    figure.colorbar(scale, ax=figure.axes, shrink=0.6, label="the weight of the x0 head")
    return figure


def _strips(seen: Behaviour) -> Figure:
    runs = seen.run.estimates[:, :, :SHOWN_RUNS].unbind(2)
    rows = [row for run in runs for row in zip(seen.names, run.unbind(1), strict=True)]
    return _sheet(rows, seen.timesteps)[0]
