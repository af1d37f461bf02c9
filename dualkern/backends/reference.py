"""The ops in plain torch: their definition, and the backend for whatever kernels do not serve."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..coefficients import ESTIMATES, Row, step_row
from .call import Call, Inputs, Launch, Options


def prepare(call: Call) -> Launch:
    return _run


def _run(call: Call) -> None:
    inputs, options, outputs, grads, row, pending = call
    targets = [x for x in grads or (*outputs, *(pending or ())) if x is not None]
    if grads:
        values = gradients(inputs, options, outputs, [grad is not None for grad in grads])
    elif row is not None:
        values = _solver_step(inputs, options, row, pending or ())
    else:
        values = evaluate(inputs, options)
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def evaluate(inputs: Inputs, options: Options) -> list[Tensor]:
    """The loss's four terms, if it is one, then the step's result, if there is one."""
    row = _row(inputs, options)
    values = [_step(inputs, options, row)] if inputs.noise is None else _loss(inputs, options, row)
    if options.steps:
        values[-1] = values[-1].to(inputs.image.dtype)
    return values


def gradients(
    inputs: Inputs, options: Options, upstream: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor]:
    """The gradients of the needed inputs, themselves differentiable."""
    names = [name for name, need in zip(Inputs._fields, needed, strict=False) if need]

    def used_outputs(*tensors: Tensor) -> list[Tensor]:
        outputs = evaluate(inputs._replace(**dict(zip(names, tensors, strict=True))), options)
        return [y for y, grad in zip(outputs, upstream, strict=True) if grad is not None]

    pull_back = torch.func.vjp(used_outputs, *(getattr(inputs, name) for name in names))[1]
    return list(pull_back([grad for grad in upstream if grad is not None]))


def working_dtype(image: Tensor) -> torch.dtype:
    return torch.float64 if image.dtype is torch.float64 else torch.float32


def _row(inputs: Inputs, options: Options) -> Row:
    levels, image = inputs.levels, inputs.image
    zero = levels.new_zeros(1, dtype=torch.int64)
    t, t_prev = (
        zero + constant if values is None else zero + values.to(levels.device) + constant
        for values, constant in zip((inputs.t, inputs.t_prev), options[:2], strict=True)
    )
    t = torch.where(t <= options.last_timestep, t, -1)
    row = step_row(levels, t, t_prev, options.eta, options.column, options.keep)
    shape = (-1,) + (1,) * (image.ndim - 1)
    return Row(*(x.to(working_dtype(image)).to(image.device).view(shape) for x in row))


def dual_heads(inputs: Inputs, options: Options) -> list[Tensor]:
    dtype, channels = working_dtype(inputs.image), inputs.image.shape[options.channel_dim]
    if inputs.eps is None or inputs.gate is None:
        return list(inputs.out.to(dtype).split([channels, channels, 1], options.channel_dim))
    return [head.to(dtype) for head in (inputs.out, inputs.eps, inputs.gate)]


def open_gate(logit: Tensor, row: Row) -> tuple[Tensor, Tensor]:
    """r and 1 − r. Only the smaller comes from a sigmoid, whose gradient is poor near 1."""
    logit = torch.where(row.signal == 0, torch.inf, logit)
    negative = logit < 0
    smaller = torch.where(negative, logit, -logit).sigmoid()
    return torch.where(negative, smaller, 1 - smaller), torch.where(negative, 1 - smaller, smaller)


def _add(total: Tensor, weight: Tensor, values: Tensor | None) -> Tensor:
    """What has no weight is not read: it may hold anything."""
    if values is None:
        return total
    return total + weight * torch.where(weight == 0, 0, values.to(total.dtype))


def estimates(inputs: Inputs, options: Options, row: Row) -> list[Tensor]:
    """m, and for a dual model also the two estimates that it blends."""
    x_t = inputs.image.to(working_dtype(inputs.image))
    if not options.dual:
        return [row.from_image * x_t + row.from_head * inputs.out.to(x_t.dtype)]
    x0_head, eps_head, logit = dual_heads(inputs, options)
    r, q = open_gate(logit, row)
    linear = row.from_image * x_t + row.from_head * eps_head
    return [r * x0_head + q * linear, x0_head, linear]


def _clipped(estimate: Tensor, options: Options) -> Tensor:
    return estimate.clamp(-options.clip, options.clip) if options.clip else estimate


def _step(inputs: Inputs, options: Options, row: Row) -> Tensor:
    raw = estimates(inputs, options, row)[0]
    result = row.image * inputs.image.to(raw.dtype) + row.clipped * _clipped(raw, options)
    return _add(_add(result, row.raw, raw if options.keep else None), row.noise, inputs.step_noise)


def _solver_step(
    inputs: Inputs, options: Options, stored: Tensor, pending: Sequence[Tensor | None]
) -> list[Tensor]:
    """The next state, then what is now set aside for each of the next steps."""
    row, shares = Row(*stored[: len(Row._fields)]), stored[len(Row._fields) :].view(-1, ESTIMATES)
    clipped = torch.stack([_clipped(x, options) for x in estimates(inputs, options, row)], -1)
    held = [x for x in pending if x is not None]
    sums = [(clipped * share[: clipped.shape[-1]]).sum(-1) for share in shares[: len(held) + 1]]
    sums[:-1] = [new + old for new, old in zip(sums, held, strict=False)]
    return [_step(inputs, options, row) + sums[0], *sums[1:]]


def _loss(inputs: Inputs, options: Options, row: Row) -> list[Tensor]:
    assert inputs.noise is not None
    x0_head, eps_head, logit = dual_heads(inputs, options)
    x0, noise, mask = inputs.image.to(logit.dtype), inputs.noise.to(logit.dtype), inputs.mask
    x_error, eps_error = x0_head - x0, eps_head - noise

    def blend_error(logit: Tensor, x_error: Tensor, eps_error: Tensor) -> Tensor:
        r, q = open_gate(logit, row)
        return r * x_error + q * (row.from_head * eps_error)

    def unmasked(x: Tensor) -> Tensor:
        return x if mask is None else torch.where(mask == 0, 0, x)

    def mean_square(error: Tensor) -> Tensor:
        squares = error.square() if mask is None else mask * error.square()
        return squares.flatten(1).mean(1)

    errors = [unmasked(x_error), unmasked(eps_error)]
    errors.append(blend_error(unmasked(logit), *(error.detach() for error in errors)))
    b = row.clipped.flatten()
    scales = (1 + 0 * b, 1 + 0 * b, b * b)  # NaN where t is out of range
    terms = [scale * mean_square(error) for scale, error in zip(scales, errors, strict=True)]
    weighted = [
        term * (constant if values is None else values)
        for term, values, constant in zip(terms, inputs.weights, options.weights, strict=True)
    ]
    terms.insert(0, weighted[0] + weighted[1] + weighted[2])
    outputs = terms if options.per_sample else [term.mean() for term in terms]
    if options.steps:
        x_t = row.signal * x0 + row.spread * noise
        mean = row.image * x_t + row.clipped * (x0 + blend_error(logit, x_error, eps_error))
        outputs.append(_add(mean, row.noise, inputs.step_noise))
    return outputs
