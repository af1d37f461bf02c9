"""How the sampler calls a model: in eval mode, at a precision, fused and compiled or not."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack

from ..backends import requested
from ..models import Denoiser
from ..models.placement import library_hooks, modules_of
from ..models.sharing import eval_mode, exclusive_use
from ..ops import Heads
from ..ops.context import allows_tf32
from .snapshot import Snapshot

_HALF = (torch.bfloat16, torch.float16)


class Network:
    """`version` is replaced whenever a graph that was captured from the network would be stale.

    New values in the same memory leave it as it is.
    """

    def __init__(
        self,
        model: Denoiser,
        timesteps: Sequence[int],
        dtype: torch.dtype | None = None,
        compile: bool = False,
        fuse: bool = True,
        adapter: Mapping[str, Tensor] | None = None,  # a table's, in place of the model's own
    ) -> None:
        self.model, self.dtype, self.compile = model, dtype, compile
        self._timesteps, self._fuse, self._adapter = timesteps, fuse, adapter
        self.version = object()
        self.has_library_hooks = False
        self._snapshot: Snapshot | None = None
        self._modes: object = None
        self._stream: torch.cuda.Stream | None = None
        self._accepts_changes = False
        self._active, self._extra = model, dict[str, Any]()
        self._whole: Any = None  # the FusedUnet, while there is one
        self._swapped: Callable[[], AbstractContextManager[None]] = nullcontext
        self._compiled: Any = None

    def __call__(self, x_t: Tensor, t: Tensor, /, **cond: Any) -> Tensor | Heads:
        if not self.compile:
            return self._active(x_t, t, **self._extra, **cond)
        if self._compiled is None:
            self._compiled = torch.compile(self._active, dynamic=False)
        # By default, compiled code would not notice a new hook.
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            return self._compiled(x_t, t, **self._extra, **cond)

    @contextmanager
    def running(self, x: Tensor) -> Iterator[None]:
        """Calls on images like `x`, during which other threads wait for the model."""
        modules = modules_of(self.model)
        with exclusive_use(modules), eval_mode() as hold, self.precision(x):
            hold(modules)
            with self.refreshed(x, modules):
                yield

    @contextmanager
    def precision(self, x: Tensor) -> Iterator[None]:
        kind = _autocast_device(x)
        casts = torch.is_autocast_enabled(kind) if self.dtype is None else self.dtype in _HALF
        dtype = self.dtype if self.dtype in _HALF else None
        # Autocast's cache would leave a graph reading stale, and then freed, copies of weights.
        autocast = torch.autocast(kind, dtype, enabled=casts, cache_enabled=False)
        with torch.inference_mode(False), torch.no_grad(), autocast:
            yield

    @contextmanager
    def refreshed(self, x: Tensor, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Reads the model as it is now. The caller has exclusive use of `modules`, in eval mode."""
        if x.is_cuda:
            self._follow(torch.cuda.current_stream(x.device))
        kind = _autocast_device(x)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        tf32 = x.is_cuda and (allows_tf32(linear=False), allows_tf32(linear=True))
        modes = autocast, tf32, requested.get(), list(map(type, _get_current_function_mode_stack()))
        if self._snapshot is None or modes != self._modes or not self._snapshot.is_current():
            self.finish()
            self.version, self._snapshot = object(), None
            self._choose_forward(modules)
            self._snapshot, self._modes = Snapshot(modules), modes
        if "diffusers" in sys.modules:
            from ..models.fused import check_size

            check_size(self.model.net, x)
        if self._whole is not None:
            self._whole.begin()
        self._accepts_changes = False
        with self._swapped():
            yield
        if self._accepts_changes:
            self._snapshot = Snapshot(modules_of(self.model))

    def accept_changes(self) -> None:
        """What a forward stores on its modules while it is captured does not outdate the graph."""
        self._accepts_changes = self._whole is None

    def finish(self) -> None:
        """Waits for the device. Freed memory may otherwise be reused by another stream too soon."""
        if self._stream is not None and self._snapshot is not None:
            self._stream.synchronize()

    def _follow(self, stream: torch.cuda.Stream) -> None:
        """Calls share buffers, so one on another stream starts after the last call's work."""
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def _choose_forward(self, modules: Sequence[nn.Module]) -> None:
        self.check()
        self.has_library_hooks = any(map(library_hooks, modules))
        model, active, whole = self.model, self.model, None
        net: Any = model.net
        self._extra, self._swapped = {}, nullcontext
        if self._adapter is not None:
            from ..models.fused.adapter import with_adapter

            # The model itself is called, since its hooks may be bound to it and not to a twin.
            net = with_adapter(model, self._adapter).net
            self._extra = {"adapter": net.adapter}
        if self._fuse and "diffusers" in sys.modules:  # or else the network has none of its blocks
            from ..models import fused

            plain = fused.is_layer(model, Denoiser) and not self.has_library_hooks
            if not (plain and fused.can_fuse_whole(net)):
                self._swapped = fused.temporary_fusion(model)
            else:
                whole, self._extra = fused.FusedUnet(net, self._timesteps, self.compile), {}
                active = Denoiser(whole, model.schedule)
        if active is not self._active:
            self._compiled = None
        self._active, self._whole = active, whole

    def check(self) -> None:
        """Refuses a model that cannot run under these settings."""
        if self._adapter is not None:
            from ..models.fused.adapter import check_upgraded

            check_upgraded(self.model)
        weight, dtype = self.model.first_weight(), self.dtype
        stored = torch.float32 if weight is None else weight.dtype
        if dtype not in (None, stored) and not (dtype in _HALF and stored is torch.float32):
            raise ValueError(
                f"dtype must be the weights' own, {stored}, or bfloat16 or float16 for float32 "
                f"weights; got {dtype}"
            )


def _autocast_device(x: Tensor) -> str:
    return x.device.type if torch.amp.is_autocast_available(x.device.type) else "cpu"
