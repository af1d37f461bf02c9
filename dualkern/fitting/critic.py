"""How far some images are from a data set, by the statistics of a small classifier's channels."""

from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from ..data import to_bytes, to_signal
from ..evaluation import Extractor
from ..evaluation.features import through_jpeg
from ..evaluation.real import RealImages
from ..models import Denoiser

NETWORK, ENLARGEMENT, LARGEST_SIZE = "timm:resnet18.a1_in1k", 3, 256
REAL_NUM, BATCH_SIZE = 2048, 32


class Critic:
    """`jpeg` compresses images first, for data that is a JPEG copy of a model's training set."""

    def __init__(
        self,
        model: Denoiser,
        data: str | PathLike[str],
        jpeg: bool,
        extractor: Extractor | None,
        device: torch.device,
    ) -> None:
        real, self._jpeg = RealImages(model, data, 0, labelled=False), jpeg
        size = min(ENLARGEMENT * max(model.shape or ()), LARGEST_SIZE)
        try:
            self._extractor = extractor or Extractor(NETWORK, size=size, device=device)
        except OSError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise OSError(f"cannot download {NETWORK} ({cause}); retry, or give no data") from error
        with torch.no_grad():
            batches = torch.arange(min(REAL_NUM, len(real))).split(BATCH_SIZE)
            seen = [self._extractor.stages(real(rows)[0].to(device)) for rows in batches]
        stages = [torch.cat(stage) for stage in zip(*seen, strict=True)]
        # The stage's own spread steadies that of a channel which is nearly constant.
        self._scales = [(x.mean(0), ((x.var(0) + x.var(0).mean()) / 2).sqrt()) for x in stages]
        if not all(spread.gt(0).all() for _, spread in self._scales):
            raise ValueError(f"{data} must hold images that differ from each other")
        self._goal = self._statistics(stages).mean(0)
        self.record = {"data": Path(data).name, "jpeg": jpeg, "extractor": self._extractor.record}

    def __call__(self, images: Tensor) -> Tensor:
        """A row for each image. For images like the data's, the rows average to zero."""
        if self._jpeg:
            compressed = to_signal(through_jpeg(to_bytes(images.detach()))).to(images)
            images = images + (compressed - images).detach()
        return self._statistics(self._extractor.stages(images)) - self._goal

    def _statistics(self, stages: list[Tensor]) -> Tensor:
        """Each channel's level, and its distance from the usual one, which keeps up variety."""
        rows = []
        for x, (mean, spread) in zip(stages, self._scales, strict=True):
            level = (x - mean) / spread
            rows.append(torch.cat([level, (level.square() + 0.25).sqrt()], 1) / x.shape[1] ** 0.5)
        return torch.cat(rows, 1)


def gap(rows: Tensor) -> Tensor:
    """The squared length of the critic's mean row, less the part that is these rows' own luck."""
    return (rows.sum(0).square().sum() - rows.square().sum()) / (len(rows) * (len(rows) - 1))
