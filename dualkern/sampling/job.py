"""Sampling straight to files: in constant memory, resumably, and shared among ranks."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from ..data.output import to_arrays
from ..models.digest import model_digest
from ..models.placement import is_readable, modules_of
from ..ranks import join_ranks
from ..schedule import check_count
from ..storage.tensors import tensors_digest
from .destinations import Destination, destination_kind
from .guidance import LABELS, class_labels
from .sampler import Sampler


class Throughput(NamedTuple):
    drawn: int  # by this call; the rest were there already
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
    *,
    label: str | int | None = None,
    guidance: float = 1.0,
) -> Throughput:
    """Write samples to a picture of a grid, to a .npz file, or to a folder.

    The same call continues an interrupted .npz file or folder. Under torchrun every rank makes it.
    """
    sampler = sampler.for_guidance(guidance)
    model, ranks = sampler.model, join_ranks(sampler.device)
    check_count(num, "num")
    labelled = bool(model.classes) or label is not None or guidance != 1
    labels = class_labels(model, num, label) if labelled else None
    cond = {} if labels is None else {LABELS: labels}
    draw = sampler.batch_maker(num, seed, batch_size, cond, {}, guidance)
    assert model.shape is not None
    kind = destination_kind(Path(out), num, model.shape)

    # Weights that a function closes over, or on disk, cannot be seen, but what they draw can.
    hidden = model.first_weight() is None or not is_readable(modules_of(model))
    settings = {
        "model": tensors_digest([sampler.sample(1)]) if hidden else model_digest(model),
        **{"num": num, "seed": seed, "batch_size": batch_size, **sampler.options},
        "label": None if labels is None or label is None else model.classes[int(labels[0])],
        "guidance": guidance,
        "device": sampler.device.type,  # each kind has its own noise
    }
    destination = kind(Path(out), settings, overwrite)

    with ExitStack() as claim:
        missing = ranks.lead(lambda: claim.enter_context(destination.claimed()))
        mine = missing[ranks.rank :: ranks.size]
        bar = tqdm(
            total=num,
            initial=num - sum(map(len, missing)),
            unit="image",
            disable=None if ranks.leads else True,
            leave=False,
        )
        batches = (draw(batch.start) for batch in mine)
        with bar:
            timings = ranks.gather(lambda: _write(mine, batches, destination, bar, ranks.size))
        for held in ranks.gather(lambda: destination.held):
            destination.held.update(held)
        ranks.lead(lambda: destination.finish(None if labels is None else labels.numpy()))
    return _throughput([t for t in timings if t], warms_up=sampler.device.type == "cuda")


def _write(
    batches: list[range], samples: Iterator[Tensor], destination: Destination, bar: tqdm, ranks: int
) -> list[tuple[int, float]]:
    """Returns each batch's size and seconds. A batch is written while the next is drawn."""
    timings = []
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for batch in batches:
            start = time.perf_counter()
            on_host = next(samples).cpu()
            timings.append((len(batch), time.perf_counter() - start))
            if writing:
                writing.result()
            writing = writer.submit(destination.write, batch, to_arrays(on_host))
            bar.update(min(len(batch) * ranks, bar.total - bar.n))  # the others keep this pace too
    if writing:
        writing.result()
    return timings


def _throughput(timings: list[list[tuple[int, float]]], warms_up: bool) -> Throughput:
    skip = warms_up and all(len(rank) > 1 for rank in timings)
    return Throughput(
        sum(size for rank in timings for size, _ in rank),
        max((sum(seconds for _, seconds in rank) for rank in timings), default=0.0),
        sum(sum(n for n, _ in rank[skip:]) / sum(s for _, s in rank[skip:]) for rank in timings),
        skip,
    )
