"""How the sampler calls a model: in eval mode, at a precision, fused and compiled or not."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..models import Denoiser
from ..ops import Heads

_HALF = (torch.bfloat16, torch.float16)


class Network:
    def __init__(
        self,
        model: Denoiser,
        timesteps: Sequence[int],
        dtype: torch.dtype | None = None,
        compile: bool = False,
        fuse: bool = True,
        adapter: Mapping[str, Tensor] | None = None,  # a table's, in place of the model's own
    ) -> None:
        weight = model.first_weight()
        stored = torch.float32 if weight is None else weight.dtype
        if dtype not in (None, stored) and not (dtype in _HALF and stored is torch.float32):
            raise ValueError(
                f"dtype must be the weights' own, {stored}, or bfloat16 or float16 for float32 "
                f"weights; got {dtype}"
            )
        self._adapter: nn.Module | None = None
        if adapter is not None:
            from ..models.fused.adapter import with_adapter

            model = with_adapter(model, adapter)
            self._adapter = model.get_submodule("net.adapter")
        self.model, self.dtype, self.compile = model, dtype, compile
        self._timesteps, self._fuse = timesteps, fuse
        self._whole: Any = None  # a Denoiser around the FusedUnet, once there is one
        self._active = model
        self._compiled: dict[Denoiser, Any] = {}

    def __call__(self, x_t: Tensor, t: Tensor, /, **cond: Any) -> Tensor | Heads:
        model = self._active
        if not self.compile:
            return model(x_t, t, **cond)
        if model not in self._compiled:
            self._compiled[model] = torch.compile(model, dynamic=False)
        return self._compiled[model](x_t, t, **cond)

    @contextmanager
    def running(self, x: Tensor) -> Iterator[None]:
        """Calls on images like `x`, along one trajectory."""
        device = x.device
        training = [module for module in self.model.modules() if module.training]
        kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        casts = torch.is_autocast_enabled(kind) if self.dtype is None else self.dtype in _HALF
        dtype = self.dtype if self.dtype in _HALF else None
        # Autocast's cache would leave a graph reading stale, and then freed, copies of weights.
        autocast = torch.autocast(kind, dtype, enabled=casts, cache_enabled=False)
        try:
            for module in training:
                module.training = False
            with torch.inference_mode(False), torch.no_grad(), autocast, self._fused(x):
                yield
        finally:
            for module in training:
                module.training = True

    def _fused(self, x: Tensor) -> AbstractContextManager[None]:
        model = self._active = self.model
        if self._adapter is not None:  # moving the caller's model does not move it
            self._adapter.to(model.first_weight())
        if "diffusers" not in sys.modules:  # then the network has none of its blocks
            return nullcontext()
        from ..models import fused

        fused.check_size(model.net, x)
        if not self._fuse:
            return nullcontext()
        if not (fused.is_layer(model, Denoiser) and fused.can_fuse_whole(model.net)):
            return fused.fused_for_now(model)
        if self._whole is None or self._whole.net.net is not model.net:
            self._whole = Denoiser(fused.FusedUnet(model.net, self._timesteps), model.schedule)
        self._whole.net.begin()
        self._active = self._whole
        return nullcontext()

    def fingerprint(self, device: torch.device, job: object) -> Hashable:
        """Changes when a captured graph would be stale. New values in the same memory are fine."""
        if not isinstance(self.model.net, nn.Module):
            return job  # what a function closes over cannot be seen, so its graph serves one job
        weights = chain(self.model.parameters(), self.model.buffers())
        return (
            self._active,
            tuple((id(x), x.data_ptr(), x.dtype, x.shape, x.stride()) for x in weights),
            tuple(
                (id(module), *module._forward_pre_hooks, *module._forward_hooks)
                for module in self.model.modules()
            ),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
