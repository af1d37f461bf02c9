"""`fuse`: gives blocks a subclass whose forward uses our kernels. Nothing else about them changes.

Each call checks the block anew, so hooks and LoRA layers may come and go afterwards.
A hook may keep a fused forward after the class has been given back, so none uses `super()`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ...graphs import is_replayed
from ...ops.conv import channels_last
from ...ops.norm import normalize
from ..placement import modules_of
from ..sharing import exclusive_use
from . import blocks
from .engines import engine_for, runs_natively
from .ordinary import is_conv, is_layer, is_ordinary, stock_class

# Smaller inputs are left to diffusers' own forward: the time goes to Python, or with few pixels to
# transforming the weights. All but the GPU's figure are measured crossovers.
LEAST = {"pixels": 64, "cpu": 1 << 13, "cpu backward": 1 << 14, "cpu half": 1 << 16, "gpu": 1 << 22}


def _pays(x: Tensor, margin: float = 1) -> bool:
    if torch.compiler.is_compiling():
        return True
    if not x.is_cpu:
        return is_replayed.get() or x.numel() >= LEAST["gpu"]
    if x.dtype is not torch.float32 or torch.is_autocast_enabled("cpu"):
        return x.numel() >= LEAST["cpu half"]
    least = margin * LEAST["cpu backward"] if torch.is_grad_enabled() else LEAST["cpu"]
    return x.numel() >= max(least, LEAST["pixels"] * x.shape[1])


def _takes(block: nn.Module, x: Tensor, *others: Any, margin: int = 1) -> bool:
    usual = x.ndim == 4 and x.numel() > 0 and not any(others)
    return usual and _pays(x, margin) and is_ordinary(block)


class FusedResnet(ResnetBlock2D):
    def forward(
        self, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        x = input_tensor
        if self.time_emb_proj is None:
            timed = temb is None and self.time_embedding_norm == "default"
        else:
            timed = temb is not None and temb.ndim == 2 and len(temb) in (1, len(x))
        if not (timed and _takes(self, x, args, kwargs)):
            return ResnetBlock2D.forward(self, x, temb, *args, **kwargs)
        return blocks.resnet(engine_for(x), self, [channels_last(x)], blocks.time_terms(self, temb))


class FusedAttention(Attention):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        x, context = _as_image(hidden_states), encoder_hidden_states
        unknown = [name for name in kwargs if name != "temb"]  # only a spatial norm reads temb
        odd = context is not None and not (
            context.ndim == 3 and len(context) == len(x) and context.numel()
        )
        # With gradients the attention itself is torch's, so there is less to gain.
        if not _takes(self, x, attention_mask is not None, unknown, odd, margin=16):
            return Attention.forward(self, hidden_states, context, attention_mask, **kwargs)
        context = None if context is None else channels_last(_as_image(context))
        out = blocks.attention(engine_for(x), self, channels_last(x), context)
        return out if hidden_states.ndim == 4 else out.squeeze(3).transpose(1, 2)


class FusedUpsample(Upsample2D):
    def forward(
        self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        x = hidden_states
        if not (_takes(self, x, output_size is not None, args, kwargs) and runs_natively(x)):
            return Upsample2D.forward(self, x, output_size, *args, **kwargs)
        return blocks.upsample(engine_for(x), self, channels_last(x))


class FusedNorm(nn.GroupNorm):
    """For the norms between blocks, which get channels-last images."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 4 and input.numel() and _pays(input) and is_layer(self, nn.GroupNorm):
            return normalize([input], blocks.norm_of(self, silu=False))
        return nn.GroupNorm.forward(self, input)


class InputConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input)


class OutputConv(nn.Conv2d):
    """Fused blocks work channels-last, which must not show in a model that was not."""

    def forward(self, input: Tensor) -> Tensor:
        out = _convolve(self, input)
        plain = self.weight.is_contiguous()
        return out.clone(memory_format=torch.contiguous_format) if plain else out


def _convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    large = x.ndim == 4 and x.numel() and _pays(x, min(1, x.shape[1] / layer.out_channels))
    if large and runs_natively(x) and is_conv(layer):
        return engine_for(x).conv([channels_last(x)], [blocks.filter_of(layer)])
    return nn.Conv2d.forward(layer, x)


_BETWEEN_BLOCKS: dict[str, type] = {
    "conv_in": InputConv,
    "conv_norm_out": FusedNorm,
    "norm": FusedNorm,
    "conv_out": OutputConv,
}
_FUSED = {kind.__bases__[0]: kind for kind in (FusedResnet, FusedAttention, FusedUpsample)}

# Device maps, offloading and `compile_repeated_blocks` pick blocks by the name of their class.
# Pickles use `__qualname__`, which stays.
for _kind in (*_FUSED.values(), *_BETWEEN_BLOCKS.values()):
    _kind.__name__ = _kind.__bases__[0].__name__


def fuse[Model: nn.Module](model: Model) -> Model:
    """Speed up a diffusers model's resnets, attention and upsamplers, in place, and return it.

    The parameters and the state dict stay as they are, and nothing is cached.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch module, such as pipe.unet; got {type(model).__name__}"
        )
    with exclusive_use(modules_of(model)):
        _set_classes(_fused_classes(model))
    if not any(stock_class(module) in _FUSED for module in model.modules()):
        warnings.warn(f"fuse found no block to swap in {type(model).__name__}", stacklevel=2)
    return model


def temporary_fusion(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts in which the model is fused, for as long as it has the same modules."""
    fused = _fused_classes(model)
    stock = {module: type(module) for module in fused}

    @contextmanager
    def swapped() -> Iterator[None]:
        try:
            _set_classes(fused)
            yield
        finally:
            _set_classes(stock)

    return swapped


def _set_classes(kinds: dict[nn.Module, type]) -> None:
    for module, kind in kinds.items():
        object.__setattr__(module, "__class__", kind)  # a module's own __setattr__ is slow


def _fused_classes(model: nn.Module) -> dict[nn.Module, type]:
    kinds: dict[nn.Module, type] = {
        m: _FUSED[type(m)] for m in model.modules() if type(m) in _FUSED
    }
    for name, module in model.named_modules() if kinds else ():
        kind = _BETWEEN_BLOCKS.get(name.rpartition(".")[2])
        if kind is not None and kind.__bases__ == (type(module),):
            kinds[module] = kind
    return kinds


def _as_image(tokens: Tensor) -> Tensor:
    return tokens.transpose(1, 2).unsqueeze(3) if tokens.ndim == 3 else tokens
