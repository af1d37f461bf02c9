"""Which modules do exactly what blocks.py says that they do.

Anything else, such as a subclass, a LoRA layer, a hook or a patch, must run as it was written.
"""

from collections.abc import Callable
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.nn.modules import module as hooks

from ...ops.context import PLAIN_TENSORS
from .patches import has_patched_class, has_patched_method, is_patched

_WEIGHT_TYPES = (*PLAIN_TENSORS, type(None))


def stock_class(module: nn.Module) -> type:
    """The module's class before `fuse` swapped it."""
    kind = type(module)
    return kind.__bases__[0] if kind.__module__ == "dualkern.models.fused.swap" else kind


def is_untouched(module: nn.Module) -> bool:
    """Whether skipping the module's call would skip nothing but the forward that it came with."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or has_patched_method(module)
        or has_patched_class(type(module))
    )


def is_layer(module: Any, kind: type) -> bool:
    if stock_class(module) is not kind or not is_untouched(module):
        return False
    return all(type(weight) in _WEIGHT_TYPES for weight in module._parameters.values())


def is_conv(module: Any, size: int = 3, stride: int = 1, pad: int = 1) -> bool:
    return (
        is_layer(module, nn.Conv2d)
        and (module.kernel_size, module.stride) == ((size, size), (stride, stride))
        and (module.padding, module.padding_mode) == ((pad, pad), "zeros")
        and (module.dilation, module.groups) == ((1, 1), 1)
    )


def _resnet(block: Any) -> bool:
    up, down = block.upsample, block.downsample
    return (
        is_layer(block.norm1, nn.GroupNorm)
        and is_layer(block.norm2, nn.GroupNorm)
        and is_layer(block.nonlinearity, nn.SiLU)
        and is_layer(block.dropout, nn.Dropout)
        and is_conv(block.conv1)
        and is_conv(block.conv2)
        and block.conv1.bias is not None
        and block.norm2.affine
        and (block.conv_shortcut is None or is_conv(block.conv_shortcut, 1, pad=0))
        and (block.time_emb_proj is None or is_layer(block.time_emb_proj, nn.Linear))
        and block.time_embedding_norm in ("default", "scale_shift")
        and (up is None or (is_layer(up, Upsample2D) and not block.down))
        and (down is None or is_layer(down, Downsample2D))
    )


def _attention(block: Any) -> bool:
    layers = block.to_q, block.to_k, block.to_v
    extras = block.spatial_norm, block.norm_cross, block.norm_q, block.norm_k
    return (
        type(block.processor) is AttnProcessor2_0
        and not is_patched(AttnProcessor2_0, "__call__")
        and all(extra is None for extra in extras)
        and block.to_out is not None
        and all(is_layer(layer, nn.Linear) for layer in (*layers, block.to_out[0]))
        and len({(layer.out_features, layer.bias is None) for layer in layers}) == 1
        and is_layer(block.to_out[1], nn.Dropout)
        and not (block.to_out[1].training and block.to_out[1].p)
        and (block.group_norm is None or is_layer(block.group_norm, nn.GroupNorm))
    )


def _upsample(block: Any) -> bool:
    return (
        block.use_conv
        and block.interpolate
        and not block.use_conv_transpose
        and block.norm is None
        and is_conv(block.conv if block.name == "conv" else block.Conv2d_0)
    )


def _downsample(block: Any) -> bool:
    return (
        block.norm is None and block.padding in (0, 1) and is_conv(block.conv, 3, 2, block.padding)
    )


BLOCKS: dict[type, Callable[[Any], bool]] = {
    ResnetBlock2D: _resnet,
    Attention: _attention,
    Upsample2D: _upsample,
    Downsample2D: _downsample,
}


def is_ordinary(block: nn.Module) -> bool:
    """Judges a block by what is inside it. Its own hooks are its caller's concern."""
    judge = BLOCKS.get(stock_class(block))
    return judge is not None and not has_patched_class(type(block)) and judge(block)
