"""Finds code that was put in place of torch's or diffusers' own.

A function is judged by where it was written, since a patch may be older than this import.
"""

from types import FunctionType
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.downsampling import Downsample2D
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch._C import _len_torch_function_stack
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ...ops.context import is_traced

_METHODS = ("forward", "_conv_forward", "_call_impl")
# The function of torch.nn.functional that each class calls, and our kernels stand in for.
_FUNCTIONS: dict[type, str] = {
    nn.Conv2d: "conv2d",
    nn.Linear: "linear",
    nn.GroupNorm: "group_norm",
    nn.SiLU: "silu",
    nn.Dropout: "dropout",
    Attention: "scaled_dot_product_attention",
    Upsample2D: "interpolate",
    Downsample2D: "pad",
}
_NATIVE = {
    "conv2d": torch.conv2d,
    "linear": torch._C._nn.linear,
    "scaled_dot_product_attention": torch._C._nn.scaled_dot_product_attention,
}
# Each class is judged again only when the functions that it was judged by are replaced.
_verdicts: dict[type, tuple[object, bool]] = {}


def has_patched_method(module: nn.Module) -> bool:
    own = module.__dict__
    return "forward" in own or "_conv_forward" in own or "_call_impl" in own


def has_patched_class(kind: type) -> bool:
    """Whether the class, one of its bases, or a function that they call has been patched."""
    parent: Any = kind.__bases__[0]
    methods = getattr(kind, "forward", None), getattr(parent, "forward", None)
    return _is_patched_class(kind, *methods, getattr(kind, "_conv_forward", None))


def is_patched(kind: type, name: str) -> bool:
    return not _was_written_in(getattr(kind, name), kind.__module__, f"{kind.__qualname__}.")


@torch.compiler.assume_constant_result
def _is_patched_class(kind: type, *watched: object) -> bool:
    """torch.compile cannot trace this. It compiles again when one of `watched` is replaced."""
    module: Any = kind
    called = vars(nn.functional).get(_FUNCTIONS.get(kind) or _FUNCTIONS.get(kind.__bases__[0], ""))
    watched = *watched, called, module.__call__, module._call_impl
    seen, patched = _verdicts.get(kind, (None, False))
    if seen != watched:
        _verdicts[kind] = watched, (patched := _has_foreign_code(kind))
    return patched or (_calls_are_intercepted() and not is_traced())  # a tracer only watches


def _has_foreign_code(kind: type) -> bool:
    for base in kind.__mro__:
        if base is nn.Module:
            break
        for name in (*_METHODS, "__call__"):
            if name in base.__dict__ and is_patched(base, name):
                return True
        if base in _FUNCTIONS and _has_patched_function(_FUNCTIONS[base]):
            return True
    return False


def _calls_are_intercepted() -> bool:
    """By a patch on every module, or by a function mode, as when diffusers skips attention."""
    if is_patched(nn.Module, "__call__") or is_patched(nn.Module, "_call_impl"):
        return True
    modes = _get_current_function_mode_stack() if _len_torch_function_stack() else ()
    return any(type(mode) is not DeviceContext for mode in modes)


def _has_patched_function(name: str) -> bool:
    function = getattr(nn.functional, name)
    if name in _NATIVE:
        return function is not _NATIVE[name]
    return not _was_written_in(function, "torch.nn.functional", name)


@torch.compiler.assume_constant_result
def _was_written_in(function: Any, module: str, prefix: str) -> bool:
    """functools.wraps copies a function's names, but not those of its code or its globals."""
    return (
        type(function) is FunctionType
        and function.__globals__.get("__name__") == module
        and function.__code__.co_qualname.startswith(prefix)
    )
