"""Compiles the Triton kernels for a GPU that is not there: python compile_triton.py 90

The ops run on CPU tensors with each launch replaced by its compilation, so the kernels are
specialised exactly as they would be on a card.
"""

import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import dualkern as dk
from dualkern.backends.norm import Norm
from dualkern.backends.triton import launch, norm
from dualkern.ops.norm import normalize

compiled = []


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda *a, **k: compiled.append(self.kernel.warmup(*a, grid=grid, **k))


def tensors(channels, spatial, dtype, channels_last=False):
    counts = (2 * channels + 1, channels, channels, channels)
    made = [torch.zeros(2, count, *spatial, dtype=dtype) for count in counts]
    if channels_last:
        made = [x.contiguous(memory_format=torch.channels_last) for x in made]
    return [x.requires_grad_() for x in made]


def ptx_of_last_launch():
    return compiled[-1].asm["ptx"]


def compile_norms():
    _, x, second, _ = tensors(128, (32, 32), torch.bfloat16, channels_last=True)
    vector = torch.ones(2, 256)
    out = normalize([x, second], Norm(vector, vector[0], vector[0], 32, 1e-5, True))
    assert "st.global.v4" in ptx_of_last_launch(), "a norm must write 16 bytes at a time"
    out.backward(out.detach())
    for x in (tensors(6, (7, 5), torch.float16)[1], torch.zeros(1, 1, 1, 1, requires_grad=True)):
        dk.group_norm_silu(x, 1).sum().backward()


def main(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.walk, launch.add_up = CompileOnly(launch.walk), CompileOnly(launch.add_up)
    norm.norm_tiles, norm.norm_groups = CompileOnly(norm.norm_tiles), CompileOnly(norm.norm_groups)
    launch.INTERPRETED = True  # lets CPU tensors through
    schedule, t = dk.Schedule.linear(), torch.tensor([5, 900])

    for dtype in (torch.float32, torch.bfloat16):
        out, x, noise, _ = tensors(3, (32, 32), dtype)
        dk.dual_step(out, x, 1, 0, schedule)
        loads = re.findall(r"ld\.global\.v4", ptx_of_last_launch())
        assert len(loads) >= 4, "dense operands must be read 16 bytes at a time"
        assert "sqrt" not in ptx_of_last_launch(), "η = 0 needs no float64 root"

    cases = [
        tensors(3, (32, 32), torch.float16, channels_last=True),
        tensors(1, (1, 1), torch.float32),  # every size is specialised to 1
        [x[..., :3, :2] for x in tensors(2, (2, 4, 4), torch.bfloat16)],
    ]
    for out, x, noise, z in cases:
        y = dk.dual_step(out, x, t, t - 1, schedule, 0.5, z, 1.0, clip_mode="keep")
        y.backward(torch.zeros_like(y))
        y, loss = dk.dual_step_loss(
            out, x, noise, t, 1, schedule, 0.5, z, (1, 2, t), "none", mask=x.detach() > 0
        )
        (y.sum() + loss.total.sum() + loss.mu.sum()).backward()
    out, x, noise, _ = cases[0]
    dk.q_sample(x, noise, t, schedule).sum().backward()
    dk.dual_loss(out, x.detach(), noise.detach(), 1, schedule).total.backward()
    model = dk.Denoiser(lambda x_t, t: out.detach(), schedule)
    dk.Sampler(model, 5, "unipc", clip=1.0)(x.detach())

    compile_norms()

    assert all(kernel.asm["cubin"] for kernel in compiled)
    print(f"Triton {triton.__version__} built {len(compiled)} kernels for sm_{capability}")


if __name__ == "__main__":
    with dk.use_backend("triton"):
        main(int(sys.argv[1]))
