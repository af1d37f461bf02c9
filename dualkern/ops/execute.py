"""Allocates an op's outputs and hands the call to a backend."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for, reference
from ..backends.call import Call, Inputs, Launch, Options
from .timesteps import beside_image, check_timesteps


def allocate_outputs(inputs: Inputs, options: Options) -> list[Tensor]:
    image = inputs.image
    if inputs.noise is None:
        return [torch.empty_like(image)]
    # Separate tensors, not views of one, so that `loss.total /= n` is allowed.
    shape, stride = (image.shape[:1], (1,)) if options.per_sample else ((), ())
    total = image.new_empty_strided(shape, stride, dtype=reference.working_dtype(image))
    terms = [total, torch.empty_like(total), torch.empty_like(total), torch.empty_like(total)]
    return [*terms, torch.empty_like(image)] if options.steps else terms


def allocate_grads(inputs: Inputs, needed: Sequence[bool]) -> list[Tensor | None]:
    sources: Any = inputs
    return [torch.empty_like(sources[i]) if need else None for i, need in enumerate(needed)]


class Execution:
    """An op with its options. It may be run again on inputs of the same shapes and strides."""

    def __init__(self, options: Options, backend: str | None) -> None:
        # A CUDA backward pass runs on another thread, which does not see use_backend.
        self.options, self.backend = options, backend
        self._forward: Launch | None = None
        self._backward: dict[Hashable, Launch] = {}

    def forward(self, inputs: Inputs) -> list[Tensor]:
        options = self.options
        if self._forward is None:
            check_timesteps(inputs, options)
            outputs = allocate_outputs(inputs, options)
            call = Call(*beside_image(inputs, options), outputs)
            self._forward = backend_for(inputs.image, self.backend)(call)
            self._forward(call)
            return outputs
        outputs = allocate_outputs(inputs, options)
        # Made without its constructor, which is a Python function.
        if not self._forward(tuple.__new__(Call, (inputs, options, outputs, (), None, None))):
            check_timesteps(inputs, options)
        return outputs

    def backward(
        self, inputs: Inputs, upstream: Sequence[Tensor | None], needed: tuple[bool, ...]
    ) -> list[Tensor | None]:
        grads = allocate_grads(inputs, needed)
        call = tuple.__new__(
            Call, (*beside_image(inputs, self.options), upstream, grads, None, None)
        )
        # Saved tensors can come back in another layout, as after offloading.
        key = (needed, *[x if x is None else (x.stride(), x.dtype) for x in (*inputs, *upstream)])
        if (launch := self._backward.get(key)) is None:
            launch = self._backward[key] = backend_for(inputs.image, self.backend)(call)
        launch(call)
        return grads
