"""Writes samples as one picture, one array, or a folder of pictures."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from ..storage import require_unused, staged
from .pixels import to_bytes

GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
MAX_GRID_SIDE, GAP = 8192, 2


def check_destination(path: Path, num: int, shape: tuple[int, ...], overwrite: bool) -> None:
    """Everything that can be refused before any sample is drawn."""
    suffix = _suffix(path)
    if suffix not in ("", ".npz", *GRID_SUFFIXES):
        raise ValueError(f"{path} must end in {', '.join(GRID_SUFFIXES)} or .npz, or be a folder")
    if not suffix:
        require_unused(path, "choose a new or empty folder")
    elif not overwrite:
        require_unused(path, "choose another name, or pass --overwrite")
    if suffix != ".npz" and not _is_picture(shape):
        raise ValueError(f"samples of shape {shape} are not pictures; write them to a .npz file")
    if suffix in GRID_SUFFIXES and _columns(num) * (max(shape[1:]) + GAP) > MAX_GRID_SIDE:
        raise ValueError(
            f"a grid of {num} would be over {MAX_GRID_SIDE} pixels a side; "
            "write to a folder or a .npz file"
        )


def write_samples(batches: Iterable[Tensor], num: int, path: Path) -> None:
    """Only a grid is held in memory. An interrupted folder keeps the pictures made so far."""
    samples = (sample for batch in batches for sample in _as_arrays(batch))
    if not _suffix(path):
        path.mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(samples):
            with staged(path / f"{index:06d}.png", durable=False) as draft:
                _picture(sample).save(draft)
        return
    with staged(path) as draft:
        if _suffix(path) == ".npz":
            _write_npz(samples, num, draft)
        else:
            _grid(list(samples)).save(draft, quality=95)


def _suffix(path: Path) -> str:
    return "" if path.is_dir() else path.suffix.lower()


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def _columns(num: int) -> int:
    return math.isqrt(num - 1) + 1


def _as_arrays(batch: Tensor) -> np.ndarray:
    """Pictures become (N, H, W, C) bytes. Latents and sequences stay as they are."""
    if _is_picture(batch.shape[1:]):
        return to_bytes(batch).permute(0, 2, 3, 1).cpu().numpy()
    return batch.float().cpu().numpy()


def _picture(sample: np.ndarray) -> Image.Image:
    return Image.fromarray(sample[..., 0] if sample.shape[2] == 1 else sample)


def _grid(samples: list[np.ndarray]) -> Image.Image:
    first, columns = _picture(samples[0]), _columns(len(samples))
    width, height, rows = first.width + GAP, first.height + GAP, math.ceil(len(samples) / columns)
    grid = Image.new(first.mode, (columns * width + GAP, rows * height + GAP), "white")
    for index, sample in enumerate(samples):
        row, column = divmod(index, columns)
        grid.paste(_picture(sample), (GAP + column * width, GAP + row * height))
    return grid


def _write_npz(samples: Iterator[np.ndarray], num: int, path: Path) -> None:
    first = next(samples)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (num, *first.shape)}
    with (
        zipfile.ZipFile(path, "w") as archive,
        archive.open("images.npy", "w", force_zip64=True) as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        for sample in chain([first], samples):
            file.write(sample.tobytes())
