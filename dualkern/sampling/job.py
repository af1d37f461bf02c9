"""Sampling straight to files."""

import time
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from ..data.output import check_destination, write_samples
from .sampler import Sampler


class Throughput(NamedTuple):
    seconds: float  # in the sampler, without writing
    images_per_second: float
    first_batch_excluded: bool  # it pays for compiling and capturing


def sample_to(
    sampler: Sampler,
    out: str | PathLike[str],
    num: int,
    seed: int = 0,
    batch_size: int = 32,
    overwrite: bool = False,
) -> Throughput:
    """Write samples to a picture of a grid, to a .npz file, or to a folder."""
    source = sampler.batches(num, seed, batch_size)
    assert sampler.model.shape is not None
    check_destination(Path(out), num, sampler.model.shape, overwrite)
    seconds = []

    def timed() -> Iterator[Tensor]:
        with tqdm(total=num, unit="image", disable=None, leave=False) as bar:
            start = time.perf_counter()
            for batch in source:
                on_host = batch.cpu()
                seconds.append(time.perf_counter() - start)
                bar.update(len(batch))
                yield on_host
                start = time.perf_counter()

    write_samples(timed(), num, Path(out))
    skipped = len(seconds) > 1 and sampler.device.type == "cuda"
    return Throughput(sum(seconds), (num - skipped * batch_size) / sum(seconds[skipped:]), skipped)
