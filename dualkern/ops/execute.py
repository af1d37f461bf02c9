"""Allocates an op's outputs and hands the call to a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import backend_for, reference
from ..backends.call import Call, Inputs, Options
from .timesteps import beside_image, check_timesteps


def allocate_outputs(inputs: Inputs, options: Options) -> list[Tensor]:
    image = inputs.image
    if inputs.noise is None:
        return [torch.empty_like(image)]
    # Separate tensors, not views of one, so that `loss.total /= n` is allowed.
    shape = image.shape[:1] if options.per_sample else ()
    total = image.new_empty(shape, dtype=reference.working_dtype(image))
    terms = [total, torch.empty_like(total), torch.empty_like(total), torch.empty_like(total)]
    return [*terms, torch.empty_like(image)] if options.steps else terms


def allocate_grads(inputs: Inputs, needed: Sequence[bool]) -> list[Tensor | None]:
    pairs = zip(inputs, needed, strict=False)
    return [torch.empty_like(x) if need and x is not None else None for x, need in pairs]


def forward(inputs: Inputs, options: Options, backend: str | None) -> list[Tensor]:
    check_timesteps(inputs, options)
    outputs = allocate_outputs(inputs, options)
    _run(inputs, options, backend, outputs, ())
    return outputs


def backward(
    inputs: Inputs,
    options: Options,
    backend: str | None,
    upstream: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    grads = allocate_grads(inputs, needed)
    _run(inputs, options, backend, upstream, grads)
    return grads


def _run(
    inputs: Inputs,
    options: Options,
    backend: str | None,
    outputs: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
) -> None:
    if not inputs.image.is_cpu:
        inputs, options = beside_image(inputs, options)
    result, terms = (outputs[-1], outputs[:-1]) if options.steps else (None, outputs)
    backend_for(inputs.image, backend)(Call(inputs, options, result, terms, grads))
