"""A solver that was fitted to one model at one number of steps, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..coefficients import ESTIMATES, REACH
from ..storage import read_versioned, write_json
from ..storage.tensors import read_tensors, tensors_digest, write_tensors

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
    adapter: Mapping[str, Tensor] | None = None  # weights that replace an upgraded model's own

    @property
    def digest(self) -> str:
        adapter = (x for _, x in sorted((self.adapter or {}).items()))
        return tensors_digest([self.image, self.weights, *adapter])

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
    """An adapter's file has a new name each time, so a kill cannot part a table from its own."""
    path = table_path(folder, len(table.timesteps))
    adapter = table.adapter and f"{path.stem}-{table.digest}.safetensors"
    if table.adapter is not None:
        write_tensors(path.parent / str(adapter), table.adapter, {"format_version": FORMAT_VERSION})
    content = {"format_version": FORMAT_VERSION, **vars(table), "adapter": adapter}
    write_json(path, content | {"image": table.image.tolist(), "weights": table.weights.tolist()})
    for other in path.parent.glob(f"{path.stem}-{'[0-9a-f]' * len(table.digest)}.safetensors"):
        if other.name != adapter:
            other.unlink()


def read_table(path: Path) -> Table:
    content = read_versioned(path, FORMAT_VERSION)
    del content["format_version"]
    try:
        for name in ("image", "weights"):
            content[name] = torch.tensor(content[name], dtype=torch.float64, device="cpu")
        if content.get("adapter") is not None:
            content["adapter"] = read_tensors(path.with_name(content["adapter"]))
        return Table(**content)
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a solver's table ({error}); remove it") from error
