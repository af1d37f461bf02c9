"""A model's bound on the likelihood of images, in bits per dimension."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference import working_dtype
from ..bound import HALF_BIN, denoising_bits, draw_timesteps, prior_bits, reconstruction_bits
from ..coefficients import OVER_SPREAD, SIGNAL
from ..models import Denoiser
from ..ops import ddim_step, q_sample
from ..ops.checks import Image
from ..sampling.conditioning import Conditioning, checked_branches, moved, rows_of
from ..sampling.guidance import LABELS
from ..sampling.network import Network
from ..sampling.noise import fill_normal, image_generators
from ..schedule import Schedule, check_count

FEWEST_STEPS = 4  # two draws of each kind of term, for the standard error
UNIFORM_SHARE = 0.1


class Bound(NamedTuple):
    """Bits per dimension, on the host. The first five have a value for each image."""

    total: Tensor
    prior: Tensor
    denoising: Tensor
    reconstruction: Tensor
    error: Tensor | None  # the standard error of `total`, where timesteps were drawn
    by_timestep: Tensor  # images × T, reconstruction first; NaN for a timestep that was not drawn


def bits_per_dim(
    model: Denoiser,
    images: Tensor,
    steps: int | None = None,
    *,
    seed: int = 0,
    batch_size: int = 32,
    cond: Conditioning | None = None,
    first_index: int = 0,
) -> Bound:
    """The variational bound on −log p of 8-bit images, scaled to [−1, 1].

    It takes a network call for each timestep. With fewer `steps`, it is an unbiased estimate.
    An image's noise depends on the seed and its index, counted from `first_index`. Tensors in
    `cond` have a row for each image, or one for all.
    """
    if not isinstance(model, Denoiser):
        raise TypeError(f"model must be a dualkern.Denoiser; got {type(model).__name__}")
    steps = check_bound_settings(model, steps, seed, batch_size)
    check_count(first_index, "first_index", least=0)
    _check_images(model, images)
    if model.classes and LABELS not in (cond or {}):
        if not model.null_class:
            raise ValueError(f"the model is class-conditional; give each image's {LABELS} in cond")
        cond = {LABELS: torch.tensor([len(model.classes)]), **(cond or {})}
    cond, _ = checked_branches(model, len(images), cond, None, 1.0)

    weight = model.first_weight()
    device = images.device if weight is None else weight.device
    dtype = working_dtype(images if weight is None else weight)
    network = Network(model, range(len(model.schedule) - 1, -1, -1))
    parts = []
    for rows in torch.arange(len(images), device="cpu").split(batch_size):
        x0, start = images.detach()[rows].to(device, dtype), first_index + int(rows[0])
        given = moved(rows_of(cond, rows, len(images)), device)
        generators = image_generators(seed, range(start, start + len(rows)), device)
        with network.running(x0):
            parts.append(_bound(network, x0, given, steps, generators))
    return Bound(*(None if x[0] is None else torch.cat(x) for x in zip(*parts, strict=True)))  # type: ignore[arg-type]


def check_bound_settings(model: Denoiser, steps: int | None, seed: int, batch_size: int) -> int:
    """Returns the number of network calls for each image."""
    count = len(model.schedule)
    steps = count if steps is None else steps
    check_count(steps, "steps", min(FEWEST_STEPS, count), count)
    check_count(seed, "seed", least=0)
    check_count(batch_size, "batch_size")
    if model.schedule.last_timestep(model.prediction) < count - 1:
        raise ValueError("an epsilon model has no bound on a schedule that ends without signal")
    return steps


def _check_images(model: Denoiser, images: Tensor) -> None:
    Image(images, "images", model.channel_dim)
    if not images.numel():
        raise ValueError(f"images must not be empty; got shape {tuple(images.shape)}")
    if model.shape and images.shape[model.channel_dim] != (0, *model.shape)[model.channel_dim]:
        raise ValueError(
            f"images must have the channels of the model's shape, {model.shape}; "
            f"got {tuple(images.shape[1:])}"
        )
    low, high = (float(x) for x in images.detach().aminmax())
    if not -1 - HALF_BIN <= low <= high <= 1 + HALF_BIN:
        raise ValueError(
            f"images must be scaled to [-1, 1], as pixels / 127.5 - 1; got {low:g} to {high:g}"
        )


def _bound(
    network: Network, x0: Tensor, cond: Conditioning, steps: int, generators: list[torch.Generator]
) -> Bound:
    model, schedule = network.model, network.model.schedule
    count, noise = len(schedule), x0.new_empty(x0.shape)
    decodings = 1 if steps == count else 2 + steps % 2
    later, weights = _draws(schedule, steps - decodings, generators)
    timesteps = torch.nn.functional.pad(later, (decodings, 0))

    columns = []
    for index, t in enumerate(timesteps.T.contiguous().to(x0.device)):
        x_t = q_sample(x0, fill_normal(noise, generators), t, schedule)
        out, variance = model.split(network(x_t, t, **cond), x_t)
        estimate = ddim_step(
            out, x_t, t, -1, schedule, model.prediction, channel_dim=model.channel_dim
        )
        if index < decodings:
            columns.append(reconstruction_bits(x0, estimate, variance, schedule))
        else:
            columns.append(denoising_bits(x0, estimate, variance, t, schedule))
    bits = torch.stack(columns, 1).cpu()

    decoded, shares = bits[:, :decodings], bits[:, decodings:] * weights
    parts = prior_bits(x0, schedule).cpu(), shares.sum(1), decoded.mean(1)
    error = None
    if steps < count:
        gaps = shares[:, ::2] - shares[:, 1::2]  # within each stratum
        error = (gaps.square().sum(1) + decoded.var(1) / decodings).sqrt()
    by_timestep = bits.new_full((len(x0), count), torch.nan)
    by_timestep.scatter_reduce_(1, timesteps, bits, "mean", include_self=False)
    return Bound(parts[0] + parts[1] + parts[2], *parts, error, by_timestep)


def _draws(
    schedule: Schedule, draws: int, generators: list[torch.Generator]
) -> tuple[Tensor, Tensor]:
    """Each image's timesteps from 1 up, and their weights: all, or two from each stratum."""
    if draws == len(schedule) - 1:
        t = torch.arange(1, len(schedule), device="cpu").expand(len(generators), -1)
        return t, torch.ones_like(t)
    # A term is about its step in log SNR, times an error in ε that fades with the signal.
    levels = schedule.levels[1:]
    sizes = -(levels[:, SIGNAL] * levels[:, OVER_SPREAD]).asinh().diff()
    probabilities = (1 - UNIFORM_SHARE) * sizes / sizes.sum() + UNIFORM_SHARE / len(sizes)
    within = torch.stack([torch.rand(draws, generator=g, device=g.device) for g in generators])
    strata = torch.arange(draws, device="cpu") // 2
    t, weights = draw_timesteps(probabilities, (strata + within.cpu().double()) / (draws // 2))
    return t + 1, weights / draws
