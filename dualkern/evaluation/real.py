"""Real images, in the form that a model takes."""

from os import PathLike

import torch
from torch import Tensor

from ..data import Images, to_signal
from ..data.output import is_picture
from ..models import Denoiser


class RealImages:
    """In an order that the seed fixes, and that repeats without end."""

    def __init__(
        self, model: Denoiser, data: str | PathLike[str], seed: int, labelled: bool = True
    ) -> None:
        if model.shape is None or not is_picture(model.shape):
            raise ValueError(f"a model of shape {model.shape} takes no pictures; give no data")
        (channels, height, width), labelled = model.shape, labelled and bool(model.classes)
        self._images = Images(data, (height, width), channels=channels, labelled=labelled)
        if labelled and tuple(self._images.classes) != model.classes:
            raise ValueError(f"{data} has other classes than the model; give no data")
        generator = torch.Generator().manual_seed(seed)
        self._order = torch.randperm(len(self._images), generator=generator)

    def __len__(self) -> int:
        return len(self._order)

    def __call__(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The images, and their labels if the model takes any."""
        chosen, labels = self._order[rows % len(self._order)].tolist(), self._images.labels
        x0 = to_signal(self._images.read(chosen))
        return x0, None if labels is None else torch.as_tensor(labels)[chosen].long()
