"""GroupNorm and SiLU in one op, with a timestep's terms folded in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import layer_backend, open_norm, requested
from ..backends import norm as reference
from ..backends.layers import new_tensor
from ..backends.norm import TABLE_ROWS, Norm, NormCall
from ..backends.reference import working_dtype
from ..schedule import check_count
from .checks import Image, number
from .context import is_batched, is_observed, is_transformed


def group_norm_silu(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """silu(group_norm(x + add)·(1 + scale) + shift), in x's dtype and layout.

    `add`, `scale` and `shift` have a value for each sample and channel: (B, C), (1, C) or (C,),
    with or without trailing dimensions of 1.
    """
    image = Image(x, "x", 1)
    channels = image.shape[1]
    if type(num_groups) is not int or num_groups < 1:
        check_count(num_groups, "num_groups")
    if channels % num_groups:
        raise ValueError(f"num_groups must divide x's {channels} channels; got {num_groups}")
    if not number(eps, "eps") >= 0:
        raise ValueError(f"eps must be at least 0; got {eps}")
    if weight is not None:
        image.beside(weight, "weight", (channels,))
    if bias is not None:
        image.beside(bias, "bias", (channels,))
    if scale is not None or shift is not None:
        scale, shift = _per_sample(image, scale, "scale"), _per_sample(image, shift, "shift")
        weight, bias = modulate(weight, bias, scale, shift)
    norm = Norm(_per_sample(image, add, "add"), weight, bias, num_groups, float(eps), True)
    return normalize([x], norm)


def _per_sample(image: Image, values: Tensor | None, name: str) -> Tensor | None:
    if values is None:
        return None
    batch, channels = image.shape[:2]
    if isinstance(values, Tensor) and values.ndim > 2:
        values = values.flatten(1) if values.shape[1] == channels else values
    shared = isinstance(values, Tensor) and values.shape in ((channels,), (1, channels))
    return image.beside(values, name, values.shape if shared else (batch, channels))


def modulate(
    weight: Tensor | None, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The gain and bias that do a norm's own, and then ·(1 + scale) + shift."""
    if scale is not None:
        factor = 1 + scale.to(working_dtype(scale))
        weight = factor if weight is None else factor * weight
        bias = None if bias is None else factor * bias
    if shift is not None:
        bias = shift if bias is None else bias + shift.to(working_dtype(shift))
    return weight, bias


def normalize(parts: Sequence[Tensor], norm: Norm) -> Tensor:
    """The norm of one image, or of two as if they were concatenated. Nothing is checked."""
    if len(parts) > 1 and parts[0].dtype != parts[1].dtype:
        parts = [torch.cat(tuple(parts), 1)]
    arguments = (parts[0], parts[1] if len(parts) > 1 else None, *norm)
    if is_transformed():
        return reference.evaluate(parts, norm)
    tensors = arguments[:5]
    if is_observed(tensors):
        return torch.ops.dualkern.group_norm(*arguments)[0]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return _apply_direct(*arguments)
    return _forward(requested.get(), *arguments)[0]


def _dense(x: Tensor, second: Tensor | None, *others: Tensor) -> tuple[list[Tensor], bool]:
    """The tensors in one dense layout, and whether that is planar."""
    planar = x.is_contiguous() and x.numel() > x.shape[0] * x.shape[1]
    tensors = [y for y in (x, second, *others) if y is not None]
    if planar:
        return [y.contiguous() for y in tensors], True
    if x.ndim == 4:
        return [y.contiguous(memory_format=torch.channels_last) for y in tensors], False
    return [y.movedim(1, -1).contiguous().movedim(-1, 1) for y in tensors], False


def _joined_like(parts: Sequence[Tensor], planar: bool) -> Tensor:
    batch, _, *sides = parts[0].shape
    return new_tensor((batch, sum([part.shape[1] for part in parts]), *sides), parts[0], planar)


def _outputs(parts: Sequence[Tensor], planar: bool) -> tuple[Tensor, Tensor]:
    out = _joined_like(parts, planar)
    batch, channels, *_ = out.shape
    return out, out.new_empty((batch, TABLE_ROWS, channels), dtype=working_dtype(out))


def _forward(
    backend: str | None, x: Tensor, second: Tensor | None, *norm: Any
) -> tuple[Tensor, Tensor]:
    parts, planar = _dense(x, second)
    out, table = _outputs(parts, planar)
    open_norm(layer_backend(x, backend))(NormCall(parts, planar, Norm(*norm), table, out))
    return out, table


def _gradient_outputs(parts: Sequence[Tensor], planar: bool) -> tuple[Tensor, Tensor]:
    grad = _joined_like(parts, planar)
    return grad, grad.new_empty((3, *grad.shape[:2]), dtype=working_dtype(grad))


def _backward(
    backend: str | None,
    upstream: Tensor,
    table: Tensor,
    x: Tensor,
    second: Tensor | None,
    *norm: Any,
) -> tuple[Tensor, Tensor]:
    (*parts, upstream), planar = _dense(x, second, upstream)
    grad, sums = _gradient_outputs(parts, planar)
    call = NormCall(parts, planar, Norm(*norm), table.contiguous(), grad, upstream, sums)
    open_norm(layer_backend(x, backend))(call)
    return grad, sums


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:5])
    # A CUDA backward pass runs on another thread, which does not see use_backend.
    ctx.backend = None if torch.compiler.is_compiling() else requested.get()
    ctx.constants = inputs[5:]


def _gradients(ctx: Any, upstream: Tensor, _: Tensor | None = None) -> tuple[Tensor | None, ...]:
    table, *tensors = ctx.saved_tensors
    x, second, *norm = tensors + list(ctx.constants)
    if torch.is_grad_enabled() or is_transformed() or is_batched(upstream):
        parts = [x] if second is None else [x, second]
        grad, sums = reference.gradients(parts, Norm(*norm), upstream)
    else:
        run = _backward_op if is_observed((upstream, *tensors)) else _backward
        grad, sums = run(ctx.backend, upstream, table, x, second, *norm)
    by_part = (grad, None) if second is None else grad.split([x.shape[1], second.shape[1]], 1)
    totals = sums.sum(1).unbind()  # most vectors serve the whole batch
    by_vector = [
        (totals[i] if norm[i].ndim == 1 else sums[i].sum_to_size(norm[i].shape)) if needed else None
        for i, needed in enumerate(ctx.needs_input_grad[2:5])
    ]
    return *by_part, *by_vector, None, None, None


class _Direct(torch.autograd.Function):
    """Skips the dispatcher, which costs more than a small norm."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        outputs = _forward(requested.get(), *arguments)
        _remember(ctx, arguments, outputs)
        return outputs[0]

    backward = staticmethod(_gradients)


_apply_direct = _Direct.apply
_ARGUMENTS = (
    "Tensor x, Tensor? second, Tensor? add, Tensor? gain, Tensor? bias, "
    "int groups, float eps, bool silu) -> (Tensor, Tensor)"
)


@torch.library.custom_op("dualkern::group_norm", mutates_args=(), schema=f"({_ARGUMENTS}")
def _forward_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _forward(requested.get(), *arguments)


@torch.library.custom_op(
    "dualkern::group_norm_backward",
    mutates_args=(),
    schema=f"(str? backend, Tensor upstream, Tensor table, {_ARGUMENTS}",
)
def _backward_op(backend: str | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _backward(backend or requested.get(), *arguments)


_forward_op.register_fake(lambda x, second, *_: _outputs(*_dense(x, second)))
_backward_op.register_fake(lambda *given: _gradient_outputs(*_dense(*given[3:5])))
_forward_op.register_autograd(_gradients, setup_context=_remember)
