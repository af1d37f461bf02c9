"""Allocates an op's outputs and hands the call to a backend."""

from collections.abc import Callable, Sequence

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
    _run(Call(*beside_image(inputs, options), outputs), backend)
    return outputs


def prepare_forward(
    inputs: Inputs, options: Options, backend: str | None
) -> Callable[[Inputs], list[Tensor]]:
    """A quicker `forward` for inputs like these, whose timesteps are on the image's device."""
    check_timesteps(inputs, options)
    example = Call(inputs, options, allocate_outputs(inputs, options))
    launch = backend_for(inputs.image, backend)(example)

    def prepared(inputs: Inputs) -> list[Tensor]:
        outputs = allocate_outputs(inputs, options)
        if not launch(Call(inputs, options, outputs)):
            check_timesteps(inputs, options)
        return outputs

    return prepared


def backward(
    inputs: Inputs,
    options: Options,
    backend: str | None,
    upstream: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    grads = allocate_grads(inputs, needed)
    _run(Call(*beside_image(inputs, options), upstream, grads), backend)
    return grads


def _run(call: Call, backend: str | None) -> None:
    backend_for(call.inputs.image, backend)(call)(call)
