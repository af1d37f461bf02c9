"""Takes a checked call to its kernel by the quickest way that is safe."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import reference, requested
from ..backends.call import DIFFERENTIABLE, Inputs, Options
from ..schedule import Schedule
from . import execute
from .autograd import Direct
from .checks import check_schedule
from .context import is_observed, is_transformed
from .timesteps import check_timesteps


def levels_for(image: Tensor, schedule: Schedule) -> Tensor:
    check_schedule(schedule)
    if type(image) is not Tensor and type(image) is not torch.nn.Parameter:
        # A fake tensor cannot meet a real one, and a fake copy must not be kept.
        return torch.tensor(schedule.levels_array, device=image.device)
    if image.is_cpu or is_transformed():
        return schedule.levels
    return schedule.levels_on(image.device)


def route(inputs: Inputs, options: Options) -> Sequence[Tensor]:
    if is_transformed():
        # Transformed tensors cannot be read, so only constants are checked.
        if inputs.t is None and inputs.t_prev is None and not torch.compiler.is_compiling():
            check_timesteps(inputs, options)
        elif options.steps and options.eta and inputs.step_noise is None:
            raise ValueError(f"noise is required: a step with eta={options.eta} adds noise")
        return reference.evaluate(inputs, options)
    if is_observed(inputs):
        return torch.ops.dualkern.fused(*inputs, *options)
    if torch.is_grad_enabled():
        differentiable = inputs[:DIFFERENTIABLE]
        for x in differentiable:
            if x is not None and x.requires_grad:
                return Direct.apply(*differentiable, inputs, options)
    return execute.forward(inputs, options, requested.get())
