"""A solver that was fitted to one model at one number of steps, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..coefficients import ESTIMATES, REACH
from ..storage import read_versioned, write_json

FORMAT_VERSION = 1
TABLES = "tables"


@dataclass(frozen=True, eq=False)
class Table:
    """Step i gives image[i]·x + Σ weights[i, k, e]·(the clipped estimate e of step i − k).

    The estimates are m, x̂ and the one from ε̂. A single-output or guided model has m alone.
    """

    timesteps: list[int]
    image: Tensor
    weights: Tensor
    clip: float | None
    guidance: float
    model: str  # the digest of the model that it was fitted to
    record: Mapping[str, Any]  # how it was fitted, and its held-out errors

    def __post_init__(self) -> None:
        steps = len(self.timesteps)
        if self.image.shape != (steps,) or self.weights.shape != (steps, REACH, ESTIMATES):
            raise ValueError(
                f"expected {steps} image weights and {steps}×{REACH}×{ESTIMATES} others"
            )
        if not (self.image.isfinite().all() and self.weights.isfinite().all()):
            raise ValueError("the weights must be finite")


def table_path(folder: Path, steps: int) -> Path:
    return folder / TABLES / f"{steps}.json"


def table_paths(folder: Path) -> list[Path]:
    return sorted(Path(folder, TABLES).glob("[!.]*.json"))


def write_table(table: Table, folder: Path) -> None:
    content = {"format_version": FORMAT_VERSION, **vars(table)}
    content |= {"image": table.image.tolist(), "weights": table.weights.tolist()}
    write_json(table_path(folder, len(table.timesteps)), content)


def read_table(path: Path) -> Table:
    content = read_versioned(path, FORMAT_VERSION)
    del content["format_version"]
    try:
        for name in ("image", "weights"):
            content[name] = torch.tensor(content[name], dtype=torch.float64, device="cpu")
        return Table(**content)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a solver's table ({error}); remove it") from error
