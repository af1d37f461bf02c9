"""What a backend is asked to do. Every op is a step or a loss, forward or backward."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

DIFFERENTIABLE = 6  # how many of the inputs, counted from the first, can take a gradient
NO_PENDING = (None,) * 3


class Inputs(NamedTuple):
    out: Tensor  # a single head, the packed heads, or x̂ where eps and gate follow
    eps: Tensor | None
    gate: Tensor | None
    image: Tensor  # x_t in a step, x0 in a loss
    noise: Tensor | None  # a loss has it, a step does not
    step_noise: Tensor | None
    mask: Tensor | None  # expanded to the image's shape
    t: Tensor | None
    t_prev: Tensor | None
    weight_x: Tensor | None
    weight_eps: Tensor | None
    weight_mu: Tensor | None
    levels: Tensor

    @property
    def weights(self) -> tuple[Tensor | None, ...]:
        return self.weight_x, self.weight_eps, self.weight_mu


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

    @property
    def weights(self) -> tuple[float, ...]:
        return self.constant_x, self.constant_eps, self.constant_mu


class Call(NamedTuple):
    inputs: Inputs
    options: Options
    # A loss's four terms, then the result of a step. A backward call finds their gradients here.
    outputs: Sequence[Tensor | None]
    grads: Sequence[Tensor | None] = ()  # to write, for each differentiable input; backward only
    row: Tensor | None = None  # a solver's coefficients, in place of the schedule's
    # What a solver's earlier steps set aside for this one and the next two; updated in place.
    pending: Sequence[Tensor | None] | None = None

    @property
    def terms(self) -> Sequence[Tensor | None]:
        return () if self.inputs.noise is None else self.outputs[:4]

    @property
    def arrays(self) -> tuple[Tensor | None, ...]:
        """The image-sized tensors, in the order of layout.SLOTS."""
        result = self.outputs[-1] if self.options.steps else None
        return (*self.inputs[:7], *(self.pending or NO_PENDING), result, *self.grads)


# Runs a call. It returns True if it also vouches for the timesteps, which spares checking them.
Launch = Callable[[Call], bool | None]

# A backend: it prepares a launch for all calls with these options, shapes, strides and dtypes.
Prepare = Callable[[Call], Launch]
