"""How the sampler calls a model: in eval mode, at a precision, compiled or not."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..models import Denoiser
from ..ops import Heads

_HALF = (torch.bfloat16, torch.float16)


class Network:
    def __init__(self, model: Denoiser, dtype: torch.dtype | None, compile: bool | None) -> None:
        weight = model.first_weight()
        stored = torch.float32 if weight is None else weight.dtype
        if dtype not in (None, stored) and not (dtype in _HALF and stored is torch.float32):
            raise ValueError(
                f"dtype must be the weights' own, {stored}, or bfloat16 or float16 for float32 "
                f"weights; got {dtype}"
            )
        self.model, self.dtype, self.compile = model, dtype, compile
        self._compiled: Any = None

    def compiles(self, device: torch.device) -> bool:
        return device.type == "cuda" if self.compile is None else self.compile

    def __call__(self, x_t: Tensor, t: Tensor, /, **cond: Any) -> Tensor | Heads:
        if not self.compiles(x_t.device):
            return self.model(x_t, t, **cond)
        if self._compiled is None:
            self._compiled = torch.compile(self.model, dynamic=False)
        try:
            return self._compiled(x_t, t, **cond)
        except RuntimeError as error:
            if self.compile:
                raise
            # If the fault is the network's and not the compiler's, it shows here.
            out = self.model(x_t, t, **cond)
            self.compile = False
            warnings.warn(f"the network runs uncompiled: {error}", stacklevel=2)
            return out

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        casts = torch.is_autocast_enabled(kind) if self.dtype is None else self.dtype in _HALF
        dtype = self.dtype if self.dtype in _HALF else None
        # Autocast's cache would leave a graph reading stale, and then freed, copies of weights.
        autocast = torch.autocast(kind, dtype, enabled=casts, cache_enabled=False)
        try:
            for module in training:
                module.training = False
            with torch.inference_mode(False), torch.no_grad(), autocast:
                yield
        finally:
            for module in training:
                module.training = True

    def fingerprint(self, device: torch.device, job: object) -> Hashable:
        """Changes when a captured graph would be stale. New values in the same memory are fine."""
        if not isinstance(self.model.net, nn.Module):
            return job  # what a function closes over cannot be seen, so its graph serves one job
        weights = chain(self.model.parameters(), self.model.buffers())
        return (
            tuple((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in weights),
            tuple(
                (id(module), *module._forward_pre_hooks, *module._forward_hooks)
                for module in self.model.modules()
            ),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
