"""The distance that tables are fitted under, and its minimum over linear combinations.

Squared error is mostly coarse structure, and is least for a blurred average. This distance is a
sum over frequency bands of ‖a − b‖ / √(‖a‖² + ‖b‖²): fine detail counts as much as coarse, and a
term is least when a is as strong as b.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

COARSEST = 4  # a side this short is not halved again
# Estimates are taken to carry bfloat16's rounding, so that no table relies on their last digits.
ROUNDING = 2.0**-9


def band_products(images: Sequence[Tensor], channel_dim: int, detail: float) -> Tensor:
    """bands × n × n: the mean product of each two images in each Haar band, finest first.

    The last image's bands, all but the coarsest, count as `detail` times what they are.
    """
    total = sum(
        _sample_products(torch.stack(samples).movedim(channel_dim, 1).double())
        for samples in zip(*images, strict=True)
    )
    assert isinstance(total, Tensor)
    total[:-1, -1] *= detail
    total[:-1, :, -1] *= detail
    return total.cpu() / len(images[0])


def _sample_products(x: Tensor) -> Tensor:
    def products(x: Tensor) -> Tensor:
        return x.flatten(1) @ x.flatten(1).T / x[0].numel()

    bands = []
    while long := [dim for dim in range(2, x.ndim) if x.shape[dim] > COARSEST]:
        for dim in long:
            x = x.narrow(dim, 0, x.shape[dim] // 2 * 2)
        whole = products(x)
        for dim in long:
            x = x.unflatten(dim, (-1, 2)).mean(dim + 1)
        bands.append(whole - products(x))
    return torch.stack([*bands, products(x)])


def _distance(products: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Between two combinations of the images whose products these are."""
    apart, strength = (a - b) @ products @ (a - b), a @ products @ a + b @ products @ b
    return ((apart.clamp(min=0) + 1e-18) / (strength.clamp(min=0) + 1e-12)).sqrt().mean()


def distance(a: Tensor, b: Tensor, channel_dim: int, detail: float = 1.0) -> float:
    """0 for equal images, and 1 for unrelated ones."""
    return float(_distance(band_products([a, b], channel_dim, detail), *torch.eye(2).double()))


def nearest_combination(
    x: Tensor,
    estimates: Sequence[Tensor],
    target: Tensor,
    carried: float,
    channel_dim: int,
    detail: float,
) -> Tensor:
    """Weights of x, then of the estimates.

    `carried`·x is set aside on both sides, since the noise in it would hide the rest.
    """
    products = band_products([x, *estimates, target], channel_dim, detail)
    if not products.isfinite().all():
        raise FloatingPointError(
            "the model's estimates hold NaN or infinity, so it cannot be tuned"
        )
    count = 1 + len(estimates)
    strength = products.sum(0).diag()
    products += torch.diag(ROUNDING**2 * strength * (torch.arange(count + 1) < count) + 1e-18)
    unit = torch.eye(count + 1).double()

    # From the least-squares answer, in coordinates where the columns are far from parallel.
    root = torch.linalg.cholesky(products.sum(0)[:count, :count])
    whitening = torch.linalg.inv(root).T
    place = (whitening.T @ products.sum(0)[:count, count]).requires_grad_()
    optimizer = torch.optim.LBFGS([place], max_iter=100, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        ours = whitening @ place @ unit[:count]
        loss = _distance(products, ours - carried * unit[0], unit[count] - carried * unit[0])
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return whitening @ place.detach()
