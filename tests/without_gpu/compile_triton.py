"""Compiles the Triton kernels for a GPU that is not there: python compile_triton.py 90

The ops run on CPU tensors with each launch replaced by its compilation, so the kernels are
specialised exactly as they would be on a card.
"""

import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import dualkern as dk
from dualkern.backends.layers import Window
from dualkern.backends.norm import Norm
from dualkern.backends.triton import conv, launch, norm, overlap, pack, tilings
from dualkern.ops.conv_choice import ConvShape, example
from dualkern.ops.norm import normalize

compiled = []
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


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
    dk.group_norm_silu(tensors(32, (256, 256), torch.float32, True)[1], 8).sum().backward()


def spilled_bytes(kernel):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_convolutions(capability):
    half, plain = torch.bfloat16, Window()
    for shape in [
        ConvShape((64, 128, 32, 32), 128, 3, plain, (), True, half),
        ConvShape((1, 256, 4, 4), 256, 3, plain, (256, 256), False, half),
        ConvShape((2, 256, 8, 8), 256, 3, Window(upsample=True), (), False, torch.float32),
        ConvShape((1, 3, 1, 7), 1, 3, Window(stride=2), (), False, torch.float16),
    ]:
        call, _ = example(shape, torch.device("cpu"))
        tiling = tilings.candidates(call)[0]
        conv.run(call, tiling)
        assert "mma" in ptx_of_last_launch(), "a convolution must use the tensor cores"
        assert compiled[-1].metadata.shared <= SHARED_MEMORY[capability], tiling
        assert not spilled_bytes(compiled[-1]), f"{tiling} spills registers"


def main(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.walk, launch.add_up = CompileOnly(launch.walk), CompileOnly(launch.add_up)
    for name in ("norm_whole", "norm_tiles", "norm_groups"):
        setattr(norm, name, CompileOnly(getattr(norm, name)))
    conv.convolve, pack.pack_filters = CompileOnly(conv.convolve), CompileOnly(pack.pack_filters)
    overlap.from_hopper_on = tilings.from_hopper_on = lambda device: capability >= 90
    tilings._size_of = lambda device: (128, SHARED_MEMORY[capability])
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
    compile_convolutions(capability)

    assert all(kernel.asm["cubin"] for kernel in compiled)
    for kernel in compiled:
        if kernel.metadata.launch_pdl:
            before, waits, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
            early = re.search(r"(ld|st|atom)\.global|cp\.async", before)
            assert waits and not early, "a kernel must wait for the last before it touches memory"
    print(f"Triton {triton.__version__} built {len(compiled)} kernels for sm_{capability}")


if __name__ == "__main__":
    with dk.use_backend("triton"):
        main(int(sys.argv[1]))
