"""Features of samples, and of data sets, which are cached."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..data import Images
from ..data.output import to_picture
from ..storage.tensors import read_into, tensors_digest, write_tensors
from .extractors import Extractor
from .scores import Moments

FORMAT_VERSION, BATCH_SIZE = 1, 32


def features_of(batches: Iterable[Tensor], count: int, extractor: Extractor) -> Tensor:
    features = []
    with tqdm(total=count, desc="Features", unit="image", disable=None, leave=False) as bar:
        for pixels in batches:
            features.append(extractor(pixels))
            bar.update(len(pixels))
    return torch.cat(features)


def subset(images: Images, most: int | None) -> list[int]:
    """A fixed random choice, since the first files of a folder are often of one class."""
    return sorted(np.random.default_rng(0).permutation(len(images))[:most].tolist())


def batches_of(images: Images, indices: list[int]) -> Iterable[Tensor]:
    starts = range(0, len(indices), BATCH_SIZE)
    return (images.read(indices[start : start + BATCH_SIZE]) for start in starts)


def data_features(images: Images, most: int | None, extractor: Extractor) -> Tensor:
    """Cached under the pixels' and the extractor's contents, so an entry cannot go stale."""
    indices = subset(images, most)
    key: Any = [FORMAT_VERSION, images.description, len(indices), extractor.record]
    path = Path(torch.hub.get_dir(), "dualkern", f"{tensors_digest([], key)}.safetensors")
    if path.exists():
        read_into(path, {"features": (features := torch.empty(len(indices), extractor.width))})
    else:
        features = features_of(batches_of(images, indices), len(indices), extractor)
        write_tensors(path, {"features": features}, {"format_version": FORMAT_VERSION, "key": key})
    return features


def published_moments(path: Path) -> Moments | None:
    """The `mu` and `sigma` of a .npz file of reference statistics; None for any other data."""
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return None
    with np.load(path, allow_pickle=False) as arrays:
        if not {"mu", "sigma"} <= set(arrays.files):
            return None
        mean, covariance = (torch.tensor(arrays[name]).double() for name in ("mu", "sigma"))
    if mean.ndim != 1 or covariance.shape != (len(mean), len(mean)):
        raise ValueError(f"in {path}, mu must have shape (D,) and sigma (D, D)")
    return Moments(mean, covariance)


def through_jpeg(pixels: Tensor) -> Tensor:
    """Compressed with Pillow's defaults, and read back."""
    decoded = []
    for image in pixels.permute(0, 2, 3, 1).cpu().numpy():
        to_picture(image).save(file := io.BytesIO(), "JPEG")
        decoded.append(np.atleast_3d(np.asarray(Image.open(file))))
    return torch.tensor(np.stack(decoded)).permute(0, 3, 1, 2)
