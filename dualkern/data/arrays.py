"""Training images from IDX, .npy and .npz files."""

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_IDX_IMAGES = b"\0\0\x08\x03"  # unsigned bytes, three dimensions


def read_images(path: Path, size: int | None = None) -> Tensor:
    """Images as (N, C, H, W) uint8; with `size`, scaled on the short side and centre-cropped."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; expected an IDX, .npy or .npz file of images")
    try:
        array = _read_numpy(path) if path.suffix.lower() in (".npy", ".npz") else _read_idx(path)
        images = _channels_last(array)
    except (ValueError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read images from {path}: {error}") from error
    if size is not None and images.shape[1:3] != (size, size):
        images = np.stack([_fit(image, size) for image in images])
    return torch.tensor(images).permute(0, 3, 1, 2)


def _read_numpy(path: Path) -> np.ndarray:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        if "images" not in loaded and len(loaded.files) != 1:
            raise ValueError(f"expected one array, or one named 'images'; found {loaded.files}")
        return loaded["images" if "images" in loaded else loaded.files[0]]


def _read_idx(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        header = file.read(16)
        if len(header) < 16 or not header.startswith(_IDX_IMAGES):
            raise ValueError("expected an IDX file of 8-bit images, or a .npy or .npz file")
        shape, pixels = struct.unpack(">3I", header[4:]), file.read()
    if len(pixels) != math.prod(shape):
        raise ValueError(f"the header promises {math.prod(shape)} bytes; found {len(pixels)}")
    return np.frombuffer(pixels, np.uint8).reshape(shape)


def _channels_last(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        raise ValueError(f"expected uint8 pixels; found {array.dtype}")
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise ValueError(
            f"expected shape (N, H, W), (N, H, W, C) or (N, C, H, W) with N ≥ 1 and C = 1 or 3; "
            f"found {array.shape}"
        )
    return images


def _fit(image: np.ndarray, size: int) -> np.ndarray:
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return np.atleast_3d(np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC)))
