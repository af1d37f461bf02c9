"""Where a network computes, and in what precision. Hooks of accelerate and diffusers may keep its
weights elsewhere, or in another dtype, between calls."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

HOOK_ATTRIBUTES = frozenset({"_hf_hook", "_diffusers_hook"})


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, several times quicker, since it makes no names."""
    found: dict[int, nn.Module] = {}
    waiting: list[nn.Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            if children := module._modules:
                waiting += reversed(children.values())
    return list(found.values())


def library_hooks(module: nn.Module) -> list[Any]:
    """The hooks that accelerate and diffusers have wrapped around this module's forward."""
    attributes = module.__dict__
    hooks: list[Any] = []
    if "_hf_hook" in attributes:
        hooks += getattr(attributes["_hf_hook"], "hooks", [attributes["_hf_hook"]])
    if "_diffusers_hook" in attributes:
        hooks += attributes["_diffusers_hook"].hooks.values()
    return hooks


def first_weight(model: nn.Module) -> Tensor | None:
    """The first weight, or an empty tensor like it as it is while the network runs."""
    device = dtype = exempt = None
    kept_in_float32: list[str] = []
    for path, module in model.named_modules():
        for hook in library_hooks(module):
            dtype = getattr(hook, "compute_dtype", dtype)
            if device is None:
                device = getattr(hook, "execution_device", None)
            if device is None:
                device = getattr(getattr(hook, "config", None), "onload_device", None)
        kept_in_float32 += getattr(type(module), "_keep_in_fp32_modules", None) or ()
        for name, weight in module._parameters.items():
            if weight is None or not weight.is_floating_point():
                continue
            if any(part in f"{path}.{name}" for part in kept_in_float32):
                exempt = weight
            elif device is None and dtype is None:
                return weight
            else:
                return weight.new_empty(0, device=device, dtype=dtype)
    return exempt


def is_readable(modules: Sequence[nn.Module]) -> bool:
    """False once diffusers has offloaded groups to disk, which leaves uninitialised tensors."""
    hooked = (module for module in modules if "_diffusers_hook" in module.__dict__)
    configs = (getattr(hook, "config", None) for m in hooked for hook in library_hooks(m))
    return not any(getattr(config, "offload_to_disk_path", None) for config in configs)


@contextmanager
def weights_fetched(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Brings the weights that accelerate has offloaded to the host, for reading."""
    with ExitStack() as stack:
        for module in [module for module in modules if "_hf_hook" in module.__dict__]:
            from accelerate import utils  # type: ignore[import-untyped]

            if utils.has_offloaded_params(module):
                stack.enter_context(utils.align_module_device(module, "cpu"))
        yield
