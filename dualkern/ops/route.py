"""Takes a call to its kernel by the quickest way that is safe.

On small images the checks cost more than the kernel, so an eager call is checked and prepared
once, and later ones with the same shapes, strides, dtypes and constants go straight through.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import reference, requested
from ..backends.call import DIFFERENTIABLE, Inputs, Options
from ..learned_schedule import DifferentiableSchedule
from ..schedule import Schedule
from .autograd import apply_direct
from .checks import check_schedule
from .context import PLAIN_TENSORS, is_observed, is_traced, is_transformed
from .execute import Execution
from .timesteps import check_timesteps

MAX_PREPARED_CALLS = 4096

# Takes the arguments as Inputs, the schedule and the settings; raises, or returns the call.
Check = Callable[..., tuple[Inputs, Options]]


class Prepared(NamedTuple):
    execution: Execution
    differentiable: bool
    levels: Tensor
    numbers: list[int]  # which arguments are not tensors, and so are in the options


def route(
    check: Check, arguments: tuple[Any, ...], schedule: Schedule, settings: tuple[Any, ...]
) -> Sequence[Tensor]:
    """`arguments` are the caller's, unchecked, in the order of Inputs and without `levels`."""
    if is_traced() or is_transformed():
        return _check_and_run(check, arguments, schedule, settings, None)
    try:
        described = [
            (x.shape, x.stride(), x.dtype, x.is_cpu or x.device, x.requires_grad)
            if type(x) in PLAIN_TENSORS
            else (None if x is None else (type(x), x))
            for x in arguments
        ]
        key = (check, settings, requested.get(), *described)
        prepared = schedule.prepared_calls.get(key)
    except (TypeError, AttributeError):  # the checks will say which argument is wrong
        return _check_and_run(check, arguments, schedule, settings, None)
    if prepared is None:
        return _check_and_run(check, arguments, schedule, settings, key)

    execution, differentiable, levels, numbers = prepared
    tensors = [*arguments, levels]
    for index in numbers:
        tensors[index] = None
    return _run_eagerly(execution, tuple.__new__(Inputs, tensors), differentiable)


def _run_eagerly(execution: Execution, inputs: Inputs, differentiable: bool) -> Sequence[Tensor]:
    if differentiable and torch.is_grad_enabled():
        return apply_direct(*inputs[:DIFFERENTIABLE], inputs, execution)
    return execution.forward(inputs)


def _check_and_run(
    check: Check,
    arguments: tuple[Any, ...],
    schedule: Schedule,
    settings: tuple[Any, ...],
    key: Hashable,
) -> Sequence[Tensor]:
    check_schedule(schedule)
    inputs, options = check(Inputs(*arguments, schedule.levels), schedule, *settings)  # type: ignore[call-arg]
    if is_transformed():
        return _run_transformed(inputs, options)
    if isinstance(schedule, DifferentiableSchedule):  # the kernels have no gradient for `levels`
        if not is_traced():
            check_timesteps(inputs, options)
        return reference.evaluate(inputs, options)
    inputs = inputs._replace(levels=_levels_for(inputs.image, schedule))
    if is_observed(inputs):
        return torch.ops.dualkern.fused(*inputs, *options)

    execution = Execution(options, requested.get())
    differentiable = any(x is not None and x.requires_grad for x in inputs)
    outputs = _run_eagerly(execution, inputs, differentiable)
    # A call whose tensors first need converting or moving is checked every time.
    pairs = list(zip(arguments, inputs, strict=False))
    device = inputs.image.device
    if key is not None and all(x is None or (x is raw and x.device == device) for raw, x in pairs):
        numbers = [index for index, (raw, x) in enumerate(pairs) if x is not raw]
        if len(schedule.prepared_calls) >= MAX_PREPARED_CALLS:
            schedule.prepared_calls.clear()
        schedule.prepared_calls[key] = Prepared(execution, differentiable, inputs.levels, numbers)
    return outputs


def _run_transformed(inputs: Inputs, options: Options) -> Sequence[Tensor]:
    # Transformed tensors cannot be read, so only constants are checked.
    if inputs.t is None and inputs.t_prev is None and not torch.compiler.is_compiling():
        check_timesteps(inputs, options)
    elif options.steps and options.eta and inputs.step_noise is None:
        raise ValueError(f"noise is required: a step with eta={options.eta} adds noise")
    return reference.evaluate(inputs, options)


def _levels_for(image: Tensor, schedule: Schedule) -> Tensor:
    if type(image) not in PLAIN_TENSORS:
        # A fake tensor cannot meet a real one, and a fake copy must not be kept.
        return torch.tensor(schedule.levels_array, device=image.device)
    return schedule.levels if image.is_cpu else schedule.levels_on(image.device)
