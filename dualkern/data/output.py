"""Samples as pictures, as a grid, and as a .npz file."""

import math
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from ..storage import staged
from .pixels import to_bytes

GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
MAX_GRID_SIDE, GAP = 8192, 2


def is_picture(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def to_arrays(batch: Tensor) -> np.ndarray:
    """Pictures become (N, H, W, C) bytes. Latents and sequences stay as they are."""
    if is_picture(batch.shape[1:]):
        return to_bytes(batch).permute(0, 2, 3, 1).cpu().numpy()
    return batch.float().cpu().numpy()


def to_picture(sample: np.ndarray) -> Image.Image:
    return Image.fromarray(sample[..., 0] if sample.shape[2] == 1 else sample)


def check_grid(num: int, shape: Sequence[int]) -> None:
    if _columns(num) * (max(shape[1:]) + GAP) > MAX_GRID_SIDE:
        raise ValueError(
            f"a grid of {num} would be over {MAX_GRID_SIDE} pixels a side; "
            "write to a folder or a .npz file"
        )


def write_grid(samples: np.ndarray, path: Path) -> None:
    first, columns = to_picture(samples[0]), _columns(len(samples))
    width, height, rows = first.width + GAP, first.height + GAP, math.ceil(len(samples) / columns)
    grid = Image.new(first.mode, (columns * width + GAP, rows * height + GAP), "white")
    for index, sample in enumerate(samples):
        row, column = divmod(index, columns)
        grid.paste(to_picture(sample), (GAP + column * width, GAP + row * height))
    with staged(path) as draft:
        grid.save(draft, quality=95)


def write_npz(
    batches: Iterable[np.ndarray], num: int, labels: np.ndarray | None, comment: str, path: Path
) -> None:
    """Holds one batch at a time. The same samples give the same bytes."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment.encode()
        with archive.open("images.npy", "w", force_zip64=True) as file:
            for index, batch in enumerate(batches):
                if index == 0:
                    shape = (num, *batch.shape[1:])
                    header = {"descr": batch.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(batch.tobytes())
        if labels is not None:
            with archive.open("labels.npy", "w") as file:
                np.save(file, labels)


def _columns(num: int) -> int:
    return math.isqrt(num - 1) + 1
