"""FID, KID, precision and recall, from features of shape (N, D). No N × N matrix is held."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK, NEIGHBOURS = 512, 3


class Moments(NamedTuple):
    mean: Tensor
    covariance: Tensor


class Kid(NamedTuple):
    """`pulls` say how much each sample, and each real image, moves the value."""

    value: float
    pulls: tuple[Tensor, Tensor]

    @property
    def error(self) -> float:
        """The standard error, to first order."""
        return float(sum(pull.var() / len(pull) for pull in self.pulls) ** 0.5)

    def minus(self, other: "Kid") -> "Kid":
        """For samples drawn from the same noises: the luck that they share leaves the error."""
        (ours, real), (theirs, their_real) = self.pulls, other.pulls
        return Kid(self.value - other.value, (ours - theirs, real - their_real))


def moments(features: Tensor) -> Moments:
    features = features.double()
    return Moments(features.mean(0), torch.atleast_2d(features.T.cov()))


def fid(ours: Moments, real: Moments) -> float:
    # The product's eigenvalues are those of a symmetric matrix, where small samples do no harm.
    values, vectors = torch.linalg.eigh(real.covariance)
    root = vectors * values.clamp(min=0).sqrt()
    overlap = torch.linalg.eigvalsh(root.T @ ours.covariance @ root).clamp(min=0).sqrt().sum()
    spread = ours.covariance.trace() + real.covariance.trace() - 2 * overlap
    return float((ours.mean - real.mean).square().sum() + spread)


def kid(ours: Tensor, real: Tensor) -> Kid:
    """The unbiased squared MMD over all pairs, with the kernel (x·y / D + 1)³."""
    ours, real = ours.double(), real.double()
    within_ours, within_real = _likeness_to_others(ours), _likeness_to_others(real)
    to_real, to_ours = _likeness(ours, real), _likeness(real, ours)
    value = within_ours.mean() + within_real.mean() - 2 * to_real.mean()
    return Kid(float(value), (2 * (within_ours - to_real), 2 * (within_real - to_ours)))


def _likeness(these: Tensor, those: Tensor) -> Tensor:
    kernels = ((block @ those.T / those.shape[1] + 1) ** 3 for block in these.split(BLOCK))
    return torch.cat([kernel.mean(1) for kernel in kernels])


def _likeness_to_others(these: Tensor) -> Tensor:
    to_itself = (these.square().mean(1) + 1) ** 3
    return (len(these) * _likeness(these, these) - to_itself) / (len(these) - 1)


def covered(these: Tensor, by: Tensor) -> float:
    """The share of `these` that lie nearer to a member of `by` than its third neighbour does.

    Samples covered by real images are precision, and the reverse is recall.
    """
    these, by = these.double(), by.double()
    reach = [torch.cdist(block, by).kthvalue(NEIGHBOURS + 1).values for block in by.split(BLOCK)]
    inside = [(torch.cdist(block, by) <= torch.cat(reach)).any(1) for block in these.split(BLOCK)]
    return float(torch.cat(inside).double().mean())
