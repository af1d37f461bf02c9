"""Fits an adapter on what a frozen U-Net computes for noised images, which is computed once."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..evaluation.real import RealImages
from ..models import Denoiser, load
from ..models.digest import model_digest
from ..models.files import write_model
from ..models.fused import can_fuse_whole
from ..models.fused.adapter import Upgraded
from ..models.sources import lasting_name
from ..ops import dual_step_loss, q_sample
from ..sampling import Sampler
from ..sampling.guidance import class_labels
from ..schedule import check_count
from ..storage import new_folder
from ..training.process import claim_threads
from .taps import POOL_BYTES, Tapped, Tapper

BATCH_SIZE, PASSES, LEARNING_RATE = 16, 16, 1e-2
# A sample costs as much as ten examples, so each is noised several times.
OWN_STEPS, USES_OF_A_SAMPLE = 10, 8

# The clean images of some examples, and their labels if the network takes any.
Source = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class Example(NamedTuple):
    x0: Tensor
    noise: Tensor
    taps: Tapped


def upgrade(
    model: Denoiser | str | PathLike[str],
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    num: int = 1600,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Denoiser:
    """A dual model around an ε or v U-Net, which it shares and leaves unchanged.

    The adapter is fitted on `num` noised images, from `data` or else the model's own samples.
    The folder `out` refers to a model that was given by name, and holds a copy of any other.
    """
    check_count(num, "num")
    check_count(seed, "seed", least=0)
    claim_threads()
    with nullcontext() if out is None else new_folder(Path(out)) as draft:
        upgraded = _upgraded(model, data, num, seed, device)
        if draft is not None:
            write_model(upgraded, draft)
    return upgraded


def _upgraded(
    model: Denoiser | str | PathLike[str],
    data: str | PathLike[str] | None,
    num: int,
    seed: int,
    device: torch.device | str | None,
) -> Denoiser:
    base = (model if isinstance(model, Denoiser) else load(model)).to(device).eval()
    net, generator = _with_new_adapter(base, seed), torch.Generator().manual_seed(seed)
    if not isinstance(model, Denoiser):
        net.base = {"source": lasting_name(model), "digest": model_digest(base)}
    net.record = {"data": data and Path(data).name, "num": num, "seed": seed}
    source = _own_samples(base, num, seed) if data is None else RealImages(base, data, seed)
    with torch.inference_mode(False), torch.enable_grad():
        _fit(net, source, num, generator)
    return base.around(net, "dual").eval()


def _with_new_adapter(base: Denoiser, seed: int) -> Upgraded:
    if base.prediction not in ("epsilon", "v_prediction"):
        raise ValueError(
            f"only an epsilon or v model can be upgraded; this is a {base.prediction} one"
        )
    weight = base.first_weight()
    if weight is None or not can_fuse_whole(base.net):
        raise ValueError(
            "only a UNet2DModel of diffusers' ordinary blocks can be upgraded; "
            "`dualkern tune` works on any network"
        )
    if base.shape is None or weight.dtype is not torch.float32:
        raise ValueError("to be upgraded, a model needs a shape and float32 weights")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Upgraded(base.net, base.schedule, base.prediction).to(weight.device)


def _own_samples(base: Denoiser, num: int, seed: int) -> Source:
    count = -(-num // USES_OF_A_SAMPLE)
    batches = Sampler(base, min(OWN_STEPS, len(base.schedule) - 1)).batches(count, seed, BATCH_SIZE)
    samples = torch.cat(
        list(tqdm(batches, "Sampling", -(-count // BATCH_SIZE), False, disable=None))
    )
    labels = class_labels(base, count) if base.classes else None
    return lambda rows: (samples[rows % count], None if labels is None else labels[rows % count])


def _fit(net: Upgraded, source: Source, num: int, generator: torch.Generator) -> None:
    optimizer, seen = torch.optim.Adam(net.adapter.parameters(), betas=(0.9, 0.99)), 0
    with tqdm(total=num * PASSES, desc="Fitting", unit="image", disable=None, leave=False) as bar:
        for pool in _pools(net, source, num, generator):
            for _ in range(PASSES):
                for rows in torch.randperm(len(pool), generator=generator).split(BATCH_SIZE):
                    done = (seen := seen + len(rows)) / (num * PASSES)
                    optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(20 * done, 1 - done)
                    _loss(net, [pool[row] for row in rows]).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    bar.update(len(rows))
    if not torch.nn.utils.get_total_norm(net.adapter.parameters()).isfinite():
        raise FloatingPointError("the fit diverged: check that the model's outputs are finite")


def _loss(net: Upgraded, batch: list[Example]) -> Tensor:
    x0, noise, parts = zip(*batch, strict=True)
    taps = Tapped.joined(parts)
    given = taps.heads(net), torch.cat(x0), torch.cat(noise), taps.t
    # A step to the clean image has B = 1, so the gate learns at every timestep.
    return dual_step_loss(*given, -1, net.schedule, weights=(1, 0, 1))[1].total


def _pools(
    net: Upgraded, source: Source, num: int, generator: torch.Generator
) -> Iterator[list[Example]]:
    """Examples of one image each, as many at a time as fit the pool."""
    count, device = net.schedule.last_timestep(net.prediction) + 1, net.adapter.terms.device
    tapper, held = Tapper(net), 0
    pool: list[Example] = []
    for rows in tqdm(torch.arange(num).split(BATCH_SIZE), "Network", leave=False, disable=None):
        x0, labels = (None if x is None else x.to(device) for x in source(rows))
        assert x0 is not None
        noise = torch.randn(x0.shape, generator=generator).to(device)
        t = torch.randint(count, (len(x0),), generator=generator).to(device)
        columns = x0, noise, *tapper(q_sample(x0, noise, t, net.schedule), t, labels)
        ones = zip(*(x.split(1) for x in columns), strict=True)
        pool += [Example(image, eps, Tapped(*taps)) for image, eps, *taps in ones]
        held += sum(x.nbytes for x in columns)
        if held >= POOL_BYTES:
            yield pool
            pool.clear()
            held = 0
    if pool:
        yield pool
