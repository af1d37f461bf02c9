"""Images from a torch Dataset."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .arrays import named_classes
from .pictures import Ranges, Size, channels_last, fit, to_levels, upright_rgb, value_range

PROBED = 256  # items that show the set's size, colour and range of values
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "F")


class Items:
    """An item is an image, a tuple of an image and a label, or a dict with those two keys."""

    def __init__(self, dataset: Any) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                "data must be a path, or a Dataset with __len__ and __getitem__; "
                f"got {type(dataset).__name__}"
            )
        if not len(dataset):
            raise ValueError("the dataset holds no images")
        self.dataset, self._ranges = dataset, Ranges()
        sizes, extremes, self.coloured = set(), [], False
        with seeded_host(0):
            for index in np.linspace(0, len(self) - 1, min(len(self), PROBED), dtype=int):
                with _naming(index):
                    values = self._values(index, probing=True)
                sizes.add((values.shape[0], values.shape[1]))
                extremes += [values.min(), values.max()]
                self.coloured |= values.shape[2] == 3
        self.size: Size | None = sizes.pop() if len(sizes) == 1 else None
        self._range = value_range(np.array(extremes))

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: Sequence[int], size: Size) -> np.ndarray:
        pictures = np.empty((len(indices), *size, 3 if self.coloured else 1), np.uint8)
        for place, index in enumerate(indices):
            with _naming(index):
                pictures[place] = fit(to_levels(self._values(index), self._range), size)
        return pictures

    def labels(self) -> tuple[list[str], np.ndarray]:
        labels = getattr(self.dataset, "targets", None)  # torchvision's, which spare the decoding
        if labels is None or getattr(self.dataset, "target_transform", None):
            labels = [self._parts(index)[1] for index in range(len(self))]
        if any(label is None or np.size(np.asarray(label)) != 1 for label in labels):
            raise ValueError("each item of the dataset must be a pair of an image and one label")
        found, places = named_classes(np.array([np.asarray(label).item() for label in labels]))
        names = {str(i): str(name) for i, name in enumerate(getattr(self.dataset, "classes", ()))}
        return [names.get(label, label) for label in found], places

    def _parts(self, index: int) -> tuple[Any, Any]:
        item = self.dataset[int(index)]
        if isinstance(item, Mapping):
            if "image" not in item:
                raise ValueError(f"expected the key 'image'; found {list(item)}")
            return item["image"], item.get("label")
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label

    def _values(self, index: int, probing: bool = False) -> np.ndarray:
        image, _ = self._parts(index)
        if isinstance(image, Image.Image):
            if probing:
                self._ranges.include(image)
            return upright_rgb(image, self._ranges)[..., : 1 if image.mode in _GREY_MODES else 3]
        if isinstance(image, Tensor):
            image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        return channels_last(np.asarray(image)[None])[0]


@contextmanager
def seeded_host(seed: int) -> Iterator[None]:
    """Seeds the generators that augmentations draw from, and then puts them back."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read item {index} of the dataset: {error}") from error
