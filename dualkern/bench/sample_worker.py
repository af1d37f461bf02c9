"""One row of `dualkern bench sample`, in a process of its own.

So no row inherits another's threads, settings or memory, and one that overruns can be stopped.
"""

import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..backends import extension, requested
from ..models import Denoiser
from ..models.sources import load_or_build
from ..models.unet import PRESETS, build_unet, sample_shape
from ..schedule import Schedule
from .memory import peak_bytes
from .samplers import Runner, Task
from .timing import seconds_a_call

SHORTEST_BURST = 0.25  # seconds


class Setting(NamedTuple):
    model: str
    size: tuple[int, int] | None
    batch_sizes: tuple[int, ...]
    steps: int
    dtype: torch.dtype
    device: torch.device
    backend: str | None
    threads: int


_calls: dict[int, Callable[[], float]] = {}


def open_model(setting: Setting) -> Denoiser:
    """A preset has random weights, the same in every process."""
    torch.manual_seed(0)
    if setting.model in PRESETS:
        unet = build_unet(setting.model, 3, 3)
        model = Denoiser(unet, Schedule.linear(), "epsilon", sample_shape(unet), clip=1.0)
    else:
        model = load_or_build(setting.model)
    if model.shape is None:
        raise ValueError(f"{setting.model} has no shape: pass shape= to Denoiser")
    if setting.size is not None:
        model.shape = (model.shape[0], *setting.size)
    return model.eval()


def set_up(build: Callable[[Task], Runner], setting: Setting, in_torch: bool) -> dict[str, Any]:
    silence = os.open(os.devnull, os.O_WRONLY)  # exporters and the profiler chatter
    os.dup2(silence, 1), os.dup2(silence, 2)
    torch.set_num_threads(setting.threads)
    requested.set(setting.backend)
    torch.backends.cudnn.benchmark = True
    device = setting.device
    task = Task(open_model(setting).to(device), setting.steps, setting.dtype)
    assert task.model.shape is not None
    noise = torch.randn(max(setting.batch_sizes), *task.model.shape).to(device)
    first = noise[: setting.batch_sizes[0]]

    began = time.perf_counter()
    runner = build(task)
    images = runner.sample(first).float().cpu().numpy()
    seconds = time.perf_counter() - began
    for size in setting.batch_sizes:
        _calls[size] = partial(seconds_a_call, partial(runner.sample, noise[:size]), 1, device)
        if size != len(first):
            _calls[size]()

    t = torch.full((len(first),), len(task.model.schedule) // 2, device=device)
    report = {
        "first_batch_s": seconds,
        "images": images,
        "output": runner.predict(first, t).float().cpu().numpy(),
        "peak_mb": _process_peak(device) / 1e6,
        "working_mb": None,
    }
    if in_torch:
        # Built anew, so that buffers which are made once and then kept count too.
        working = peak_bytes(lambda: build(task._replace(steps=1)).sample(first), device)
        report["working_mb"] = (working + extension().cpu.scratch_bytes()) / 1e6
    return report


def burst(size: int) -> float:
    """Seconds a batch."""
    times = [_calls[size]()]
    while sum(times) < SHORTEST_BURST:
        times.append(_calls[size]())
    return sum(times) / len(times)


def _process_peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
