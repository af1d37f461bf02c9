"""Images in IDX, .npy and .npz files, which are mapped and never loaded whole."""

import errno
import gzip
import math
import mmap
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import numpy as np

from .pictures import Size, channels_last, fit, to_levels, value_range

_IDX_BYTES = b"\0\0\x08"
# What the two arrays are called: by us, by np.savez, by Keras and by MedMNIST.
_MEMBERS = {
    "images": ("images", "arr_0", "x_train", "train_images"),
    "labels": ("labels", "arr_1", "y_train", "train_labels"),
}


class ArrayFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _naming(path, "images"):
            array, self._mapping = _map(path, "images")
            self._images = channels_last(array)
            self._range = (0, 255) if array.dtype == np.uint8 else value_range(self._extremes())
        self.size: Size | None = self._images.shape[1], self._images.shape[2]

    def __len__(self) -> int:
        return len(self._images)

    def read(self, indices: Sequence[int], size: Size) -> np.ndarray:
        pictures = np.empty((len(indices), *size, self._images.shape[3]), np.uint8)
        for place, index in enumerate(indices):
            pictures[place] = fit(to_levels(self._images[index], self._range), size)
        self._release()
        return pictures

    def _extremes(self) -> np.ndarray:
        found = []
        for chunk in np.array_split(self._images, min(len(self), self._images.nbytes >> 22) or 1):
            found += [chunk.min(), chunk.max()]
            self._release()
        return np.array(found)

    def _release(self) -> None:
        """Or every page that was ever read counts as this process's memory."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def labels(self) -> tuple[list[str], np.ndarray]:
        path = self.path.with_name(re.sub(r"images(.)idx3", r"labels\1idx1", self.path.name))
        with _naming(path, "labels"):
            if path == self.path and path.suffix.lower() != ".npz":
                raise ValueError("use a .npz file with 'images' and 'labels', or an IDX pair")
            labels, _ = _map(path, "labels")
            if labels.shape not in ((len(self),), (len(self), 1)):
                raise ValueError(f"expected {len(self)} labels; found shape {labels.shape}")
        return named_classes(labels.ravel())


def named_classes(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The distinct labels in order, and each label's place among them."""
    distinct, places = np.unique(labels, return_inverse=True)
    return distinct.astype(str).tolist(), places


@contextmanager
def _naming(path: Path, what: str) -> Iterator[None]:
    faults = ValueError, EOFError, struct.error, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error
    try:
        yield
    except faults as error:
        raise ValueError(f"cannot read {what} from {path}: {error}") from error


def _map(path: Path, what: str) -> tuple[np.ndarray, mmap.mmap]:
    with _unpacked(path, what) as file:
        shape, by_columns, dtype = _header(file)
        start, mapping = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if dtype.kind not in ("buif" if what == "images" else "buifSU"):
        raise ValueError(f"expected an array of numbers; found {dtype}")
    if (promised := math.prod(shape) * dtype.itemsize) != len(mapping) - start:
        raise ValueError(f"the header promises {promised} bytes; found {len(mapping) - start}")
    return np.ndarray(shape, dtype, mapping, start, order="F" if by_columns else "C"), mapping


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    start, npy = file.read(4), np.lib.format
    if len(start) == 4 and start.startswith(_IDX_BYTES):
        return struct.unpack(f">{start[3]}I", file.read(4 * start[3])), False, np.dtype(np.uint8)
    if start != npy.MAGIC_PREFIX[:4]:
        raise ValueError("expected a folder of images, or an IDX, .npy or .npz file")
    file.seek(0)
    first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)


@contextmanager
def _unpacked(path: Path, what: str) -> Iterator[IO[bytes]]:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".gz"):
        with path.open("rb") as file:
            yield file
        return
    packed: Any = _member(path, what) if suffix == ".npz" else gzip.open(path)  # noqa: SIM115
    with packed, TemporaryFile() as copy:
        try:
            # A handle of its own, whose buffer cannot fail a second time when `copy` is closed.
            with open(copy.fileno(), "wb", closefd=False) as writer:
                shutil.copyfileobj(packed, writer)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                f"{gettempdir()} has no room to unpack {path}; free some, or set TMPDIR"
            ) from error
        copy.seek(0)
        yield copy


def _member(path: Path, what: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        found = {name.removesuffix(".npy"): name for name in archive.namelist()}
        names = found if len(found) == 1 and what == "images" else _MEMBERS[what]
        for name in names:
            if name in found:
                return archive.open(found[name])
    raise ValueError(f"expected an array named '{what}'; found {list(found)}")
