"""Which backend serves a call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from . import norm, reference
from .call import Prepare
from .layers import norm_layer
from .native import CpuBackend, CudaBackend

BACKENDS = ("reference", "cpu", "cuda", "triton")
_FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

requested: ContextVar[str | None] = ContextVar("dualkern backend", default=None)


class BackendUnavailableError(RuntimeError):
    pass


class FallbackWarning(UserWarning):
    """A fast path could not be used. The results are right, but they come more slowly."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the ops in this block on one backend. One that cannot serve a call raises."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    token = requested.set(name)
    try:
        yield
    finally:
        requested.reset(token)


def backend_for(image: Tensor, name: str | None) -> Prepare:
    """The named backend, or the fastest that can take this tensor."""
    if image.dtype is torch.float64:
        if name not in (None, "reference"):
            raise BackendUnavailableError(f"the {name} backend does not take float64")
        return reference.prepare
    prepare = open_backend(name, image.device)
    return prepare if image.numel() else reference.prepare


@cache
def default_backend(device: torch.device) -> str:
    candidates = _FASTEST_FIRST.get(device.type, ())
    return next((name for name in candidates if not obstacle(name, device)), "reference")


@cache
def open_backend(name: str | None, device: torch.device) -> Prepare:
    name = name or default_backend(device)
    if reason := obstacle(name, device):
        raise BackendUnavailableError(f"the {name} backend is not available: {reason}")
    match name:
        case "cpu":
            return CpuBackend(extension()).prepare
        case "cuda":
            return CudaBackend(extension()).prepare
        case "triton":
            return import_module(".triton.launch", __name__).prepare
    return reference.prepare


def layer_backend(x: Tensor, name: str | None) -> str:
    """Whose kernels run the network's layers. On a GPU they are Triton's, under `cuda` too."""
    if backend_for(x, name) is reference.prepare:
        return "reference"
    return "triton" if name == "triton" else _default_layer_backend(x.device)


@cache
def _default_layer_backend(device: torch.device) -> str:
    name = "cpu" if device.type == "cpu" else "triton"
    return "reference" if obstacle(name, device) else name


def has_triton_convolutions(device: torch.device) -> bool:
    """They need tensor cores that take bfloat16 and TF32."""
    return is_nvidia_from(device, (8, 0))


@cache
def is_nvidia_from(device: torch.device, capability: tuple[int, int]) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= capability


def open_norm(name: str) -> Callable[[norm.NormCall], None]:
    if name == "triton":
        return import_module(".triton.norm", __name__).run
    return norm.run if name == "reference" else lambda call: norm_layer(call)()


def obstacle(name: str, device: torch.device) -> str:
    """Why a backend cannot run on a device; empty if it can."""
    if name == "reference":
        return ""
    try:
        if name == "triton":
            return import_module(".triton.launch", __name__).obstacle(device)
        built = hasattr(extension(), name)
    except ImportError as error:
        remedy = "`pip install triton`" if name == "triton" else "`pip install -e .` in a checkout"
        return f"it cannot be imported ({error}); try {remedy}"
    if not built:
        return "nvcc was not used when dualkern was built"
    if device.type != name:
        return f"it takes {name} tensors, not {device.type} ones"
    if name == "cuda" and torch.version.hip:
        return "this is a ROCm build of torch"
    return extension().cuda.obstacle(device.index or 0) if name == "cuda" else ""


def extension() -> ModuleType:
    # Loaded after torch, it shares torch's OpenMP threads.
    return import_module("dualkern._C")
