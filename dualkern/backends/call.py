"""What a backend is asked to do. Every op is a step or a loss, forward or backward."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

DIFFERENTIABLE = 6  # how many of the inputs, counted from the first, can take a gradient


class Inputs(NamedTuple):
    out: Tensor  # a single head, the packed heads, or x̂ where eps and gate follow
    eps: Tensor | None
    gate: Tensor | None
    image: Tensor  # x_t in a step, x0 in a loss
    noise: Tensor | None  # a loss has it, a step does not
    step_noise: Tensor | None
    mask: Tensor | None  # expanded to the image's shape
    levels: Tensor
    t: Tensor | None
    t_prev: Tensor | None
    weight_x: Tensor | None = None
    weight_eps: Tensor | None = None
    weight_mu: Tensor | None = None


class Options(NamedTuple):
    """A timestep or a weight is its constant here, plus its tensor in Inputs if there is one."""

    t_constant: int
    t_prev_constant: int
    last_timestep: int
    column: int
    dual: bool
    channel_dim: int
    eta: float
    clip: float  # 0 for none
    keep: bool
    steps: bool = True  # whether there is an image-sized result
    per_sample: bool = False
    constant_x: float = 0.0
    constant_eps: float = 0.0
    constant_mu: float = 0.0


class Call(NamedTuple):
    """A forward call writes `result` and `terms`. A backward one finds their gradients there."""

    inputs: Inputs
    options: Options
    result: Tensor | None
    terms: Sequence[Tensor | None] = ()  # total, x, eps and mu
    grads: Sequence[Tensor | None] = ()  # to write, for each differentiable input; backward only
    row: Tensor | None = None  # a solver's coefficients, in place of the schedule's
    history: Tensor | None = None  # the last step's estimate, replaced by this one's

    @property
    def arrays(self) -> tuple[Tensor | None, ...]:
        """The image-sized tensors, in the order of layout.SLOTS."""
        return (*self.inputs[:7], self.history, self.result, *self.grads)

    @property
    def weights(self) -> list[tuple[Tensor | None, float]]:
        return list(zip(self.inputs[-3:], self.options[-3:], strict=True))
