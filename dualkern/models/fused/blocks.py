"""What diffusers' blocks compute, said once in terms of an engine's layers."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.layers import Filter, Window
from ...backends.norm import Norm
from ...backends.reference import working_dtype
from ...ops.conv import channels_last
from ...ops.norm import modulate, normalize
from .engines import CpuEngine, Engine, Shortcut, runs_natively
from .tape import Tape


def filter_of(layer: Any) -> Filter:
    return Filter(layer.weight, layer.bias)


def norm_of(layer: Any, silu: bool = True) -> Norm:
    return Norm(None, layer.weight, layer.bias, layer.num_groups, layer.eps, silu)


def time_terms(block: Any, embedding: Tensor | None) -> Tensor | None:
    """What a resnet's second norm needs of the timestep, with a row for each embedding."""
    if embedding is None or block.time_emb_proj is None:
        return None
    terms = block.time_emb_proj(embedding if block.skip_time_act else F.silu(embedding))
    if block.time_embedding_norm == "default":
        return terms.to(working_dtype(terms)) + block.conv1.bias
    gain, bias = modulate(block.norm2.weight, block.norm2.bias, *terms.chunk(2, 1))
    assert gain is not None and bias is not None
    return torch.cat([gain, bias], 1)


def joined_time_terms(resnets: Sequence[Any], embedding: Tensor) -> list[Tensor]:
    """Side by side, the `time_terms` of these blocks. On a GPU, launches cost more than copies."""
    alike = all(b.time_embedding_norm == "default" and not b.skip_time_act for b in resnets)
    if embedding.is_cpu or not alike or any(b.time_emb_proj.bias is None for b in resnets):
        return [cast(Tensor, time_terms(block, embedding)) for block in resnets]
    weight, bias = map(torch.cat, zip(*(filter_of(b.time_emb_proj) for b in resnets), strict=True))
    terms = F.linear(F.silu(embedding), weight, bias)
    return [terms.to(working_dtype(terms)) + torch.cat([block.conv1.bias for block in resnets])]


def resnet(engine: Engine, block: Any, parts: Sequence[Tensor], terms: Tensor | None) -> Tensor:
    """The first convolution's bias, and the timestep's terms, are folded into the second norm."""
    first, norm = [Filter(block.conv1.weight)], norm_of(block.norm1)
    if block.down:
        pooled = engine.apply(lambda x: F.avg_pool2d(normalize([x], norm), 2), *parts)
        hidden, parts = engine.conv([pooled], first), [engine.apply(_halve, *parts)]
    else:
        hidden = engine.conv(parts, first, norm, Window(upsample=block.up))
        parts = [engine.apply(_double, *parts)] if block.up else parts

    second = norm_of(block.norm2)._replace(add=block.conv1.bias)
    if terms is not None and block.time_embedding_norm == "default":
        second = second._replace(add=terms)
    elif terms is not None:
        gain, bias = terms.chunk(2, 1)
        second = second._replace(gain=gain, bias=bias)
    drops = block.dropout.training and block.dropout.p
    if drops:
        hidden = _drop(normalize([hidden], second), block.dropout.p)
    last, before, scale = (
        filter_of(block.conv2),
        None if drops else second,
        1 / block.output_scale_factor,
    )
    if block.conv_shortcut is not None:
        shortcut = Shortcut(parts, filter_of(block.conv_shortcut))
        return engine.conv_with_shortcut(hidden, last, before, shortcut, scale)
    residual = parts[0] if len(parts) == 1 else engine.apply(_concatenate, *parts)
    return engine.conv([hidden], [last], before, residual=residual, scale=scale)


def attention(engine: Engine, block: Any, x: Tensor, context: Tensor | None = None) -> Tensor:
    """Tokens are the pixels of an image, in `context` too."""
    norm = None if block.group_norm is None else norm_of(block.group_norm, silu=False)
    query, key, value = filter_of(block.to_q), filter_of(block.to_k), filter_of(block.to_v)
    out = filter_of(block.to_out[0])
    width, foldable = len(query.weight), context is None and block.heads == 1
    if isinstance(engine, Tape) and foldable and norm and width == x.shape[1] <= x[0, 0].numel():
        # With one head, the keys' filter can act on the queries and the values' on the result.
        keys_and_values = engine.normalize(x, norm)
        queries = engine.conv([keys_and_values], [_then(query, Filter(key.weight.T))])
        out = _then(value, out)
    elif context is None:
        queries = keys_and_values = engine.conv([x], [query, key, value], norm)
    else:
        queries = engine.conv([x], [query], norm)
        keys_and_values = engine.conv([context], [key, value])
    return engine.conv(
        [engine.attend(queries, keys_and_values, block.heads, width)],
        [out],
        residual=x if block.residual_connection else None,
        scale=1 / block.rescale_output_factor,
    )


def upsample(engine: Engine, block: Any, x: Tensor) -> Tensor:
    conv = block.conv if block.name == "conv" else block.Conv2d_0
    return engine.conv([x], [filter_of(conv)], window=Window(upsample=True))


def downsample(engine: Engine, block: Any, x: Tensor) -> Tensor:
    return engine.conv([x], [filter_of(block.conv)], window=Window(2, block.padding == 1))


def _then(first: Filter, second: Filter) -> Filter:
    """One filter for two. Ours is the product, since its bits do not depend on the threads."""
    bias = first.weight.new_zeros(len(first.weight)) if first.bias is None else first.bias
    columns = channels_last(first.weight[None, :, :, None])
    weight = CpuEngine().conv([columns], [Filter(second.weight)])[0, :, :, 0]
    return Filter(weight, CpuEngine().conv([bias[None, :, None, None].clone()], [second]).flatten())


def _drop(x: Tensor, rate: float) -> Tensor:
    """Dropout from 16 random bits a value. On a CPU, drawing 64 takes most of torch's time."""
    levels = 1 << 16
    dropped = round(rate * levels)
    if not (runs_natively(x) and 1 << 8 < dropped < levels - (1 << 8)):
        return F.dropout(x, rate)
    bits = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
    kept = bits.view(torch.int16).as_strided(x.shape, x.stride()).float().ge_(dropped - levels // 2)
    return x * kept.mul_(levels / (levels - dropped))


def _double(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


def _halve(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2)


def _concatenate(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)
