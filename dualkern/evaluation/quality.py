"""Scores of a sampler, or of saved images, against a data set."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..data import Images, to_bytes
from ..data.output import is_picture
from ..models.digest import model_digest
from ..sampling import Sampler
from ..schedule import check_count
from .extractors import Extractor
from .features import (
    batches_of,
    data_features,
    features_of,
    published_moments,
    subset,
    through_jpeg,
)
from .scores import NEIGHBOURS, covered, fid, kid, moments

FORMAT_VERSION, DEFAULT_NUM, FEWEST = 1, 10_000, NEIGHBOURS + 1


class _Samples(NamedTuple):
    batches: Iterable[Tensor]  # drawn or read only when asked for
    shape: tuple[int, ...]
    record: dict[str, Any]


def evaluate(
    samples: Sampler | str | PathLike[str],
    data: str | PathLike[str],
    extractor: Extractor | None = None,
    *,
    num: int | None = None,
    data_num: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    guidance: float = 1.0,
    jpeg: bool = False,
) -> dict[str, Any]:
    """FID, KID with its standard error, precision and recall, and all that they depend on.

    `samples` is a sampler, which draws `num` images (10,000 by default), or a folder or file of
    images. `data` is another, or a .npz file of published statistics, which give FID alone.
    `jpeg` compresses the samples first, for data that is a JPEG copy of a model's training set.
    """
    for name, count in (("num", num), ("data_num", data_num)):
        if count is not None:
            check_count(count, name, least=FEWEST)
    if isinstance(samples, Sampler):
        ours = _drawn(samples, num or DEFAULT_NUM, seed, batch_size, guidance)
    else:
        ours = _saved(samples, num)
    published = published_moments(Path(data))
    images = None if published else _enough(Images(data, (ours.shape[1], ours.shape[2])), data)
    extractor = extractor or Extractor()
    if published and len(published.mean) != extractor.width:
        raise ValueError(
            f"{data} describes {len(published.mean)} features and the extractor gives "
            f"{extractor.width}; choose the extractor that it was made with"
        )

    real = None if images is None else data_features(images, data_num, extractor)
    batches = map(through_jpeg, ours.batches) if jpeg else ours.batches
    features = features_of(batches, ours.record["num"], extractor)
    scores = dict.fromkeys(("fid", "kid", "kid_error", "precision", "recall"))
    data_record: dict[str, Any] = {"name": Path(data).name}
    if published:
        scores["fid"] = fid(moments(features), published)
    elif images is not None and real is not None:
        distance = kid(features, real)
        scores |= {
            "fid": fid(moments(features), moments(real)),
            **{"kid": distance.value, "kid_error": distance.error},
            **{"precision": covered(features, real), "recall": covered(real, features)},
        }
        data_record |= {
            **{"holds": images.description, "num": len(real)},
            **{"resize": "bicubic, on the short side", "crop": "centre"},
        }
    return {
        "format_version": FORMAT_VERSION,
        **scores,
        "samples": {**ours.record, "rounding": "to 8 bits", "jpeg": jpeg},
        "data": data_record,
        "extractor": extractor.record,
    }


def _drawn(sampler: Sampler, num: int, seed: int, batch_size: int, guidance: float) -> _Samples:
    sampler, shape = sampler.for_guidance(guidance), sampler.model.shape
    if shape is None or not is_picture(shape):
        raise ValueError(f"only grey or RGB pictures can be scored; the model's shape is {shape}")
    batches = sampler.batches(num, seed, batch_size, guidance=guidance)
    record = {"model": model_digest(sampler.model), "num": num, "seed": seed, "guidance": guidance}
    record |= {**sampler.options, "device": sampler.device.type}
    return _Samples(map(to_bytes, batches), shape, record)


def _saved(path: str | PathLike[str], num: int | None) -> _Samples:
    images = _enough(Images(path), path)
    indices = subset(images, num)
    record = {"name": Path(path).name, "holds": images.description, "num": len(indices)}
    return _Samples(batches_of(images, indices), images.shape, record)


def _enough(images: Images, path: str | PathLike[str]) -> Images:
    if len(images) < FEWEST:
        raise ValueError(f"scores need at least {FEWEST} images; {path} has {len(images)}")
    return images
