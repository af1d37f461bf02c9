"""Which backends run on this machine, and whether they agree with float64."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import ops
from .backends import BACKENDS, default_backend, has_triton_convolutions, obstacle, use_backend
from .backends.layers import Window
from .schedule import Schedule

# Relative L2 error: some roundings of float32 arithmetic, or one unit of a 16-bit result.
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10}


class Finding(NamedTuple):
    backend: str
    device: torch.device
    default: bool
    absence: str  # why the backend cannot run; empty if it can
    errors: dict[torch.dtype, float]
    fault: str  # empty if all is well


def examine() -> list[Finding]:
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    has_gpu = torch.cuda.is_available()
    findings = []
    for backend in BACKENDS:
        device = gpu if has_gpu and backend in ("cuda", "triton") else cpu
        absence, errors, fault = obstacle(backend, device), {}, ""
        if "takes cuda tensors" in absence:
            absence = "torch sees no GPU"
        if not absence:
            try:
                errors = {dtype: worst_error(backend, device, dtype) for dtype in TOLERANCES}
                if backend == "triton" and has_triton_convolutions(device):
                    fault = _convolution_fault(device)
            except Exception as error:
                fault = f"{type(error).__name__}: {error}"
        if not all(error <= TOLERANCES[dtype] for dtype, error in errors.items()):
            fault = "its results are off"
        default = backend == default_backend(device)
        findings.append(Finding(backend, device, default, absence, errors, fault))
    return findings


def worst_error(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """Over every op and gradient, in both layouts."""
    generator = torch.Generator().manual_seed(0)
    images = [torch.randn(3, c, 8, 10, generator=generator).to(dtype) for c in (7, 3, 3, 3)]
    with use_backend("reference"):
        exact = _results([x.double() for x in images])
    errors = []
    for layout in (torch.contiguous_format, torch.channels_last):
        with use_backend(backend):
            found = _results([x.to(device, memory_format=layout) for x in images])
        errors += [(x.cpu() - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def _convolution_fault(device: torch.device) -> str:
    """Why a kernel would be dropped for a small map or for a large one; empty if none is."""
    from .ops.conv_choice import ConvShape, trials

    for image in ((1, 128, 4, 4), (32, 128, 32, 32)):
        shape = ConvShape(image, 128, 3, Window(), (64,), False, torch.bfloat16)
        for tiling, _, fault in trials(shape, device):
            if fault:
                return f"the convolution with {tiling} would be dropped: {fault}"
    return ""


def _results(images: list[Tensor]) -> list[Tensor]:
    out, x, noise, z = (image.detach().requires_grad_() for image in images)
    schedule, t = Schedule.linear(), torch.tensor([0, 400, 999], device=x.device)
    step = ops.dual_step(out, x, t, t // 2 - 1, schedule, 0.5, z, clip=1.0)
    x_prev, loss = ops.dual_step_loss(out, x, noise, t, t // 2 - 1, schedule, 0.5, z)
    normed = ops.group_norm_silu(x, 1)
    results = [
        *(normed, *torch.autograd.grad(normed, x, z)),
        ops.q_sample(x, noise, t, schedule),
        ops.dual_x0(out, x, t, schedule),
        ops.ddim_step(noise, x, t, t - 1, schedule, "v_prediction"),
        *ops.dual_loss(out, x, noise, t, schedule),
        *(step, x_prev, *loss),
        *torch.autograd.grad(step, (out, x, z), z),
        *torch.autograd.grad(loss.total, (out, x, noise)),
    ]
    return [result.detach() for result in results]
