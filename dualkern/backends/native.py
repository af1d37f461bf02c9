"""The C++ and CUDA kernels of the extension, which is handed addresses and strides."""

from abc import ABC, abstractmethod
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch

from .call import NO_PENDING, Call, Inputs, Launch, Options
from .layout import Signature, layout_of, signature

# Where each tensor stands in the list that `_addresses` makes.
_T, _T_PREV, _WEIGHTS, _LEVELS = map(Inputs._fields.index, ("t", "t_prev", "weight_x", "levels"))
_ROW, *_PENDING, _OUTPUTS = range(len(Inputs._fields), len(Inputs._fields) + 5)


def _addresses(call: Call) -> list[int]:
    inputs, _, outputs, grads, row, pending = call
    tensors = (*inputs, row, *(pending or NO_PENDING), *outputs, *grads)
    return [0 if x is None else x.data_ptr() for x in tensors]


class NativeBackend(ABC):
    def __init__(self, extension: ModuleType) -> None:
        self.extension = extension
        self._cached_launch = lru_cache(maxsize=512)(self._new_launch)

    def prepare(self, call: Call) -> Launch:
        vectors = (*call.inputs[_T:_LEVELS], *call.terms)
        strides = tuple([x.stride(0) if x is not None and x.ndim else 0 for x in vectors])
        return self._cached_launch(signature(call), call.options, strides, bool(call.grads))

    def _new_launch(
        self, signature: Signature, options: Options, strides: tuple[int, ...], backward: bool
    ) -> Launch:
        t, t_prev, *others = strides
        weights = [(_WEIGHTS + i, others[i], value) for i, value in enumerate(options.weights)]
        terms = [(_OUTPUTS + i, stride, 0.0) for i, stride in enumerate(others[3:])]
        result = _OUTPUTS + len(terms)
        grads = result + options.steps
        place_of_array = [*range(7), *_PENDING, result, *range(grads, grads + 6)]
        size, channels_inner, views = layout_of(signature)
        plan = self.extension.Plan(
            *(size, channels_inner),
            [(slot, place_of_array[array], *rest) for slot, array, *rest in views],
            (
                *(_ROW, _LEVELS, options.last_timestep, options.column),
                *((_T, t, options.t_constant), (_T_PREV, t_prev, options.t_prev_constant)),
                *(options.eta, options.clip, options.keep),
            ),
            *(weights, terms, options.per_sample, backward),
        )
        return self.launcher(plan, sums=bool(terms) and not backward)

    @abstractmethod
    def launcher(self, plan: Any, sums: bool) -> Launch: ...


class CpuBackend(NativeBackend):
    def launcher(self, plan: Any, sums: bool) -> Launch:
        run = self.extension.cpu.run
        return lambda call: run(plan, _addresses(call), torch.get_num_threads())


class CudaBackend(NativeBackend):
    def launcher(self, plan: Any, sums: bool) -> Launch:
        kernels = self.extension.cuda

        def launch(call: Call) -> bool:
            image, addresses, scratch = call.inputs.image, _addresses(call), 0
            device, stream = self.place(image)
            if sums:
                count = kernels.partial_count(plan, addresses, device)
                partials = image.new_empty(count, dtype=torch.float64)
                scratch = partials.data_ptr()
            kernels.run(plan, addresses, device, stream, scratch)
            return image.is_cuda  # there, checking timesteps would synchronise

        return launch

    def place(self, image: torch.Tensor) -> tuple[int, int]:
        index = image.get_device()
        # torch.cuda.current_stream() takes as long as a launch; this is the call Triton makes.
        return index, torch._C._cuda_getCurrentRawStream(index)
