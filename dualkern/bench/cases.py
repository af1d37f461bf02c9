"""What is timed: an op on inputs of one shape, layout and dtype, in four ways."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..schedule import Schedule
from . import plain

OPS = (
    *("q_sample", "dual_x0", "dual_step", "ddim_step"),
    *("dual_loss", "dual_loss+backward", "dual_step_loss"),
)
SHAPES = ((1, 3, 32, 32), (128, 3, 32, 32), (32, 3, 256, 256))
LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
VARIANTS = ("dualkern", "eager", "compile", "copy")
_STRIDE = 100


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    layout: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.op}-{'x'.join(map(str, self.shape))}-{self.layout}-{self.dtype}"

    def channels_moved(self) -> list[tuple[int, int]]:
        """For each pass, how many channels it must read and write."""
        image = self.shape[1]
        packed = 2 * image + 1
        return {
            "q_sample": [(2 * image, image)],
            "ddim_step": [(2 * image, image)],
            "dual_x0": [(packed + image, image)],
            "dual_step": [(packed + image, image)],
            "dual_loss": [(packed + 2 * image, 0)],
            "dual_loss+backward": [(packed + 2 * image, 0), (packed + 2 * image, packed)],
            "dual_step_loss": [(packed + 2 * image, image)],
        }[self.op]

    def bytes_moved(self) -> int:
        batch, _, height, width = self.shape
        channels = sum(map(sum, self.channels_moved()))
        return batch * channels * height * width * DTYPES[self.dtype].itemsize


def variants(case: Case, device: torch.device) -> dict[str, Callable[[], Any]]:
    """All but "copy" return the same tensors. Starts torch.compile afresh."""
    batch, channels, height, width = case.shape
    generator = torch.Generator(device).manual_seed(0)
    out, x, noise = (
        torch.randn(batch, count, height, width, generator=generator, device=device).to(
            DTYPES[case.dtype], memory_format=LAYOUTS[case.layout]
        )
        for count in (2 * channels + 1, channels, channels)
    )
    schedule = Schedule.linear()
    t = torch.randint(_STRIDE, 1000, (batch,), generator=generator, device=device)
    t_prev = t - _STRIDE
    op, _, backward = case.op.partition("+")

    def step_and_total() -> tuple[Tensor, Tensor]:
        x_prev, loss = ops.dual_step_loss(out, x, noise, t, t_prev, schedule)
        return x_prev, loss.total

    calls: dict[str, tuple[Callable[[], Any], tuple[Tensor, ...]]] = {
        "q_sample": (lambda: ops.q_sample(x, noise, t, schedule), (x, noise)),
        "dual_x0": (lambda: ops.dual_x0(out, x, t, schedule), (out, x)),
        "dual_step": (lambda: ops.dual_step(out, x, t, t_prev, schedule, clip=1.0), (out, x)),
        "ddim_step": (lambda: ops.ddim_step(noise, x, t, t_prev, schedule, clip=1.0), (noise, x)),
        "dual_loss": (lambda: ops.dual_loss(out, x, noise, t, schedule).total, (out, x, noise)),
        "dual_step_loss": (step_and_total, (out, x, noise)),
    }
    ours, images = calls[op]
    k = plain.tables(schedule, *((1, 1.0) if op == "dual_loss" else (_STRIDE, 0.0)), device)
    torch.compiler.reset()
    eager = getattr(plain, op)
    compiled = torch.compile(eager, fullgraph=True, dynamic=False)
    found = {
        "dualkern": ours,
        "eager": lambda: eager(*images, t, k),
        "compile": lambda: compiled(*images, t, k),
    }
    if backward:
        out.requires_grad_()
        found = {name: _with_backward(call, out) for name, call in found.items()}
    return {**found, "copy": _copy(case, device)}


def _with_backward(loss: Callable[[], Tensor], out: Tensor) -> Callable[[], Any]:
    return lambda: torch.autograd.grad(loss(), out)


def _copy(case: Case, device: torch.device) -> Callable[[], Any]:
    """Moves as many bytes as the op must, half in and half out, into fresh memory.

    The fresh part is the size of the op's own output, so the two take the same page faults.
    """
    total = case.bytes_moved() // 2
    passes = case.channels_moved()
    written = case.bytes_moved() * sum(w for _, w in passes) // sum(map(sum, passes))
    words = torch.ones(total // 4, device=device)
    fresh, rest = words[: written // 4], words[written // 4 :]
    reused = torch.empty_like(rest)
    return lambda: (reused.copy_(rest), fresh.clone())
