"""What the kernels need of a scheduler's tensors, which its users replace and edit at will."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..schedule import Schedule

FAINTEST = 1e-60  # an ᾱ that is as good as 0, and whose root's reciprocal is finite in float32


class Derived:
    """Keeps a value until a tensor that it was made from is replaced, or edited in place."""

    def __init__(self) -> None:
        self._kept: tuple[tuple[Any, ...], Any, Any] = (), None, None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Derived, ()  # a copy of a tensor starts its count of edits anew

    def get[T](self, make: Callable[..., T], source: Any, *settings: Any) -> T:
        """`make(source, *settings)`. The settings are compared by value."""
        sources, state, value = self._kept
        same = len(sources) > 0 and sources[0] is source and sources[1:] == settings
        if torch.compiler.is_compiling():  # a compiler cannot read the count of edits
            return value if same else make(source, *settings)
        now = edits(source)
        if not same or now != state:
            value = make(source, *settings)
            self._kept = (source, *settings), now, value
        return value


def edits(source: Any) -> Any:
    """Changes when a tensor or a list is edited in place."""
    if not isinstance(source, Tensor):
        return list(source)
    if source.is_inference():  # these count no edits, and reading one on a GPU would wait for it
        return source.tolist() if source.is_cpu else None
    return source._version


def schedule_of(alphas_cumprod: Tensor, may_vanish: bool = True) -> Schedule:
    """float32 rounds the levels of steep or tiny βs to 0, to 1 or to each other; this parts them.

    With `may_vanish`, a last level of 0 stays 0.
    """
    given = torch.as_tensor(alphas_cumprod).detach().cpu().double()
    slope = 1 - 1e-15 * torch.arange(1, len(given) + 1, dtype=torch.float64, device="cpu")
    levels = given.masked_fill(given == 0, FAINTEST) * slope
    if may_vanish and given[-1] == 0:
        levels[-1] = 0
    return Schedule(levels)


def successors(timesteps: Tensor, count: int, end: int, device: torch.device) -> Tensor:
    """For each of `count` timesteps, the highest of these that lies below it, or else `end`."""
    rising = torch.as_tensor(timesteps).long().sort().values.to(device)
    below = torch.searchsorted(rising, torch.arange(count, device=device))
    return torch.cat([rising.new_full((1,), end), rising])[below]


def uncut(timesteps: Tensor, whole: Tensor) -> Tensor:
    """`whole` if these timesteps are a slice of it, and otherwise themselves.

    One timestep from the middle is taken for a list of its own.
    """
    part, listed = torch.as_tensor(timesteps).tolist(), whole.tolist()
    start = listed.index(part[0]) if len(part) > 1 and part[0] in listed else 0
    return whole if listed[start : start + len(part)] == part else torch.as_tensor(timesteps)
