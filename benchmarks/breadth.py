"""Functions beyond the step and loss ops, small and large, each beside its eager twin."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, UNet2DModel
from torch import nn

import dualkern as dk
from dualkern.bench.timing import time_interleaved
from dualkern.diffusers import DualPipeline, DualScheduler
from dualkern.models.unet import build_unet

Case = tuple[str, Callable[[], Any], Callable[[], Any]]  # a name, ours, and the plain way
SCHEDULE, SHAPES = dk.Schedule.linear(), [(2, 3, 20, 24), (24, 5, 96, 80)]


def norms() -> Iterator[Case]:
    def plain(x, groups, weight, bias):
        return F.silu(F.group_norm(x, groups, weight, bias))

    def with_backward(norm, x, groups, weight, bias):
        return torch.autograd.grad(norm(x, groups, weight, bias), (x, weight, bias), x)

    for shape in (1, 64, 8, 8), (2, 96, 12, 20), (6, 320, 48, 40):
        for layout in torch.contiguous_format, torch.channels_last:
            x, name = torch.randn(shape).to(memory_format=layout), f"{shape}, {layout}"
            given = x, 32, *torch.randn(2, shape[1])
            yield (
                f"group_norm_silu {name}",
                *(partial(f, *given) for f in (dk.group_norm_silu, plain)),
            )
            given = [v.clone().requires_grad_() if torch.is_tensor(v) else v for v in given]
            calls = (partial(with_backward, f, *given) for f in (dk.group_norm_silu, plain))
            yield f"group_norm_silu and backward {name}", *calls


def posteriors() -> Iterator[Case]:
    tables = torch.rand(3, 1000, 1, 1, 1)

    def plain(x0, x_t, t):
        return tables[0][t] * x0 + tables[1][t] * x_t, tables[2][t]

    for shape in SHAPES:
        given = *torch.randn(2, *shape), torch.randint(1000, shape[:1])
        yield f"posterior {shape}", partial(dk.posterior, *given, SCHEDULE), partial(plain, *given)


def schedulers() -> Iterator[Case]:
    def both(call):
        return (partial(call, scheduler) for scheduler in pair)

    pair = DualScheduler(), DDIMScheduler()
    yield "scheduler, new", DualScheduler, DDIMScheduler
    yield "scheduler.set_timesteps", *both(lambda s: s.set_timesteps(50))
    for shape in SHAPES:
        (a, b), t = torch.randn(2, *shape), torch.randint(1000, shape[:1])
        for name in "add_noise", "get_velocity":
            yield f"scheduler.{name} {shape}", *(partial(getattr(s, name), a, b, t) for s in pair)
        for eta in 0.0, 1.0:
            yield (
                f"scheduler.step {shape}, eta {eta}",
                *(partial(s.step, a, 500, b, eta) for s in pair),
            )


def fused_networks() -> Iterator[Case]:
    def call(unet, x, backward):
        with torch.set_grad_enabled(backward):
            loss = unet(x, 500).sample.sum()
        return torch.autograd.grad(loss, list(unet.parameters())) if backward else loss

    plain = build_unet("tiny", 3, 3).eval()
    pair = dk.fuse(copy.deepcopy(plain)), plain
    for shape in (1, 3, 16, 24), (1, 3, 32, 32), (12, 3, 48, 40):
        for backward in False, True:
            calls = (partial(call, unet, torch.randn(shape), backward) for unet in pair)
            yield f"fuse{' and backward' * backward} {shape}", *calls


def loop(net: Callable[..., Any], x: torch.Tensor, steps: int, scheduler: Any) -> torch.Tensor:
    scheduler.set_timesteps(steps)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(net(x, t), t, x).prev_sample
    return x


def samplers() -> Iterator[Case]:
    layers = nn.Sequential(nn.Linear(7, 64), nn.SiLU(), nn.Linear(64, 7))
    small = dk.Denoiser(lambda x, t: layers(x), SCHEDULE, "epsilon", channel_dim=-1)
    for shape in (1, 16, 7), (200, 48, 7):
        x = torch.randn(shape)
        plain = partial(loop, small.net, x, 10, DDIMScheduler())
        yield f"Sampler, a small function {shape}", partial(dk.Sampler(small, 10, "ddim"), x), plain
    unet = build_unet("tiny", 3, 3, 24).eval()
    model = dk.Denoiser(unet, SCHEDULE, "epsilon", (3, 24, 24), clip=1.0)
    pipelines = DualPipeline(model), DDIMPipeline(unet, DDIMScheduler())
    for pipeline in pipelines:
        pipeline.set_progress_bar_config(disable=True)
    for batch, steps in (1, 1), (1, 10), (20, 4):
        x, name = torch.randn(batch, 3, 24, 24), f"batch {batch}, {steps} steps"
        plain = partial(loop, lambda x, t: unet(x, t).sample, x, steps, DDIMScheduler())
        yield f"Sampler, {name}", partial(dk.Sampler(model, steps, "ddim"), x), plain
        calls = (partial(p, batch_size=batch, num_inference_steps=steps) for p in pipelines)
        yield f"pipeline, {name}", *calls
    for batch in 1, 20:
        # The plain way's network calls alone, with none of the bound's arithmetic.
        x = torch.rand(batch, 3, 24, 24)
        plain = partial(loop, lambda x, t: unet(x, t).sample, x, 8, DDPMScheduler())
        yield f"bits_per_dim, batch {batch}", partial(dk.bits_per_dim, model, x, 8), plain


def files() -> Iterator[Case]:
    with TemporaryDirectory() as scratch:
        for preset in "tiny", "cifar10":
            model = dk.Denoiser(build_unet(preset, 3, 3, 32), SCHEDULE, "epsilon")
            dk.save(model, folder := Path(scratch, preset))

            def saved(save: Callable[[str], Any]) -> None:
                with TemporaryDirectory(dir=scratch) as out:
                    save(out)

            ways = partial(dk.save, model), model.net.save_pretrained
            yield f"save {preset}", *(partial(saved, way) for way in ways)
            plain = partial(UNet2DModel.from_pretrained, folder / "unet", low_cpu_mem_usage=False)
            yield f"load {preset}", partial(dk.load, folder), plain


def main() -> None:
    for group in norms, posteriors, schedulers, fused_networks, samplers, files:
        for name, ours, plain in group():
            found = time_interleaved({"ours": ours, "plain": plain}, torch.device("cpu"), 0.6)
            mine, theirs = (timing.median_us for timing in found.values())
            print(f"{theirs / mine:6.2f}× {mine:10.0f} µs  {name}", flush=True)


if __name__ == "__main__":
    main()
