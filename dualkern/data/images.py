"""A set of images of one shape, from any source, checked before it is used."""

import hashlib
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..ranks import ALONE, Ranks
from .arrays import ArrayFile
from .datasets import Items
from .folder import Folder
from .pictures import Size

HELD_BYTES = 1 << 30  # a larger set is read again for each batch
LARGEST_OWN_SIDE = 256
_CHUNK_BYTES = 4 << 20


class Images:
    """From a folder, an IDX, .npy or .npz file, or a torch Dataset.

    Without `size`, images keep their own, unless they differ or are large and there is a
    `default_size`. Without `channels`, files that are all grey have one. Files are all decoded
    here, so that a broken one is named now; `held` keeps the pixels of a small set.
    """

    def __init__(
        self,
        data: Any,
        size: int | Size | None = None,
        *,
        default_size: Size | None = None,
        channels: int | None = None,
        labelled: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        self.source = source = _open(data)
        self.classes: list[str] = []
        self.labels: np.ndarray | None = None
        if labelled:
            self.classes, self.labels = source.labels()
        own = source.size
        if default_size and (own is None or max(own) > LARGEST_OWN_SIDE):
            own = default_size
        if (chosen := (size, size) if isinstance(size, int) else size or own) is None:
            raise ValueError("the images differ in size; choose one size for them all")
        self.size = chosen

        held = None
        if isinstance(source, Items):  # whose pixels may be drawn anew at every reading
            digest, coloured = "a dataset", source.coloured
        else:
            digest, coloured, held = _survey(source, self.size, ranks)
        self.shape = (channels or (3 if coloured else 1), *self.size)
        if coloured and channels == 1:
            raise ValueError("the images are in colour and the model is grey; convert them")
        self.held = None if held is None else self._as_tensor(held)

        # Tells sets apart by what they hold, wherever their files are.
        self.description = f"{len(self)} images of {'×'.join(map(str, self.shape))} ({digest})"
        if self.labels is not None:
            labels = hashlib.sha256(ascii(self.classes).encode() + self.labels.tobytes())
            self.description += f" in {len(self.classes)} classes ({labels.hexdigest()[:16]})"

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: Sequence[int]) -> Tensor:
        """(N, C, H, W) uint8, from the source."""
        return self._as_tensor(self.source.read(indices, self.size))

    def _as_tensor(self, pixels: np.ndarray) -> Tensor:
        channels = self.shape[0]
        chosen = torch.from_numpy(pixels)[..., :channels].expand(-1, -1, -1, channels)
        return chosen.contiguous().permute(0, 3, 1, 2)


def read_images(path: str | PathLike[str], size: int | None = None) -> Tensor:
    """All of them, as (N, C, H, W) uint8; with `size`, scaled on the short side and cropped."""
    images = Images(path, size)
    return images.read(range(len(images))) if images.held is None else images.held


def _open(data: Any) -> Folder | ArrayFile | Items:
    if not isinstance(data, str | PathLike):
        return Items(data)
    path = Path(data).expanduser().absolute()
    return Folder(path) if path.is_dir() else ArrayFile(path)


def _survey(
    source: Folder | ArrayFile, size: Size, ranks: Ranks
) -> tuple[str, bool, np.ndarray | None]:
    """A digest of the pixels, whether any has a colour, and all of them if they are few."""
    shape = source.read([0], size).shape[1:]
    count, per_chunk = len(source), math.ceil(_CHUNK_BYTES / (3 * math.prod(size)))
    held = np.empty((count, *shape), np.uint8) if count * math.prod(shape) <= HELD_BYTES else None
    starts = range(0, count, per_chunk)
    mine = starts if held is not None else starts[ranks.rank :: ranks.size]

    def look(start: int) -> tuple[int, bytes, bool]:
        pixels = source.read(range(start, min(start + per_chunk, count)), size)
        if held is not None:
            held[start : start + per_chunk] = pixels
        return start, hashlib.sha256(pixels.data).digest(), bool((pixels != pixels[..., :1]).any())

    quiet = None if ranks.leads else True
    with tqdm(mine, "Checking the images", leave=False, disable=quiet, delay=1) as bar:
        shares = ranks.gather(lambda: [look(start) for start in bar])
    _, digests, colours = zip(*sorted({chunk for share in shares for chunk in share}), strict=True)
    # An array says how many channels it has. A folder's files are in whatever mode they were saved.
    coloured = any(colours) if isinstance(source, Folder) else shape[2] == 3
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16], coloured, held
