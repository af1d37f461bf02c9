"""The C++ and CUDA kernels of the extension, which is handed addresses and strides."""

from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .layout import Signature, layout_of, signature


class NativeBackend:
    """The CPU kernels. The CUDA ones differ only in where they run and in their scratch."""

    def __init__(self, extension: ModuleType, kernels: ModuleType) -> None:
        self.kernels = kernels

        @lru_cache(maxsize=512)
        def plan(signature: Signature) -> Any:
            return extension.Plan(*layout_of(signature))

        self.plan = plan

    def place(self, image: Tensor) -> Any:
        return torch.get_num_threads()

    def partials(self, plan: Any, addresses: list[int], image: Tensor) -> Tensor | None:
        return None

    def run(self, call: Call) -> None:
        inputs, options, arrays = call.inputs, call.options, call.arrays
        plan = self.plan(signature(call, arrays))
        addresses = [0 if x is None else x.data_ptr() for x in arrays]
        coefficients = (
            0 if call.row is None else call.row.data_ptr(),
            inputs.levels.data_ptr(),
            options.last_timestep,
            options.column,
            _per_sample(inputs.t, options.t_constant),
            _per_sample(inputs.t_prev, options.t_prev_constant),
            options.eta,
            options.clip,
            options.keep,
        )
        backward, place = bool(call.grads), self.place(inputs.image)
        if inputs.noise is None:
            self.kernels.step(plan, addresses, coefficients, backward, place)
            return
        partials = None if backward else self.partials(plan, addresses, inputs.image)
        self.kernels.loss(
            *(plan, addresses, coefficients, backward, place),
            [_per_sample(*weight) for weight in call.weights],
            [_per_sample(term, 0.0) for term in call.terms],
            options.per_sample,
            0 if partials is None else partials.data_ptr(),
        )


class CudaBackend(NativeBackend):
    def place(self, image: Tensor) -> tuple[int, int]:
        index = image.get_device()
        # torch.cuda.current_stream() takes as long as a launch; this is the call Triton makes.
        return index, torch._C._cuda_getCurrentRawStream(index)

    def partials(self, plan: Any, addresses: list[int], image: Tensor) -> Tensor:
        return image.new_empty(self.kernels.partial_count(plan, addresses), dtype=torch.float64)


def _per_sample(values: Tensor | None, constant: float) -> tuple[int, int, float]:
    if values is None:
        return 0, 0, constant
    stride = values.stride()
    return values.data_ptr(), stride[0] if stride else 0, constant
