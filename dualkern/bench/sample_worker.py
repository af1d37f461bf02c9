"""One row of `dualkern bench sample`, in a process of its own.

So no row inherits another's threads, settings or memory, and one that overruns can be stopped.
"""

import os
import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends import FallbackWarning, extension, requested
from ..models import Denoiser
from ..models.sources import load_or_build
from ..models.unet import PRESETS, build_unet, sample_shape
from ..schedule import Schedule
from .memory import peak_bytes
from .samplers import OURS_ON_CUDA, Build, Runner, Task, eager
from .timing import seconds_a_call

SHORTEST_BURST = 0.25, 0.05  # seconds, on a CPU and on a GPU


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


def start(setting: Setting, log: Path) -> int:
    """Returns the process's number."""
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)  # compilers chatter
    os.dup2(output, 1), os.dup2(output, 2)
    torch.set_num_threads(setting.threads)
    requested.set(setting.backend)
    warnings.simplefilter("error", FallbackWarning)  # or a slow path would pass for our kernels
    return os.getpid()


def set_up(name: str, build: Build, setting: Setting) -> dict[str, Any]:
    device, first_size = setting.device, setting.batch_sizes[0]
    # The peers get their best setting, and dualkern gets what its users get.
    torch.backends.cudnn.benchmark = name not in OURS_ON_CUDA
    task, first = _task_and_noise(setting, first_size)

    began = time.perf_counter()
    runner = build(task)
    images = runner.sample(first).float().cpu().numpy()
    seconds = time.perf_counter() - began
    for size in setting.batch_sizes:
        sample = partial(runner.sample, _noise(task, size, device))
        _calls[size] = partial(seconds_a_call, sample, 1, device)
        if size != first_size:
            _calls[size]()

    report = {
        "first_batch_s": seconds,
        "images": images,
        "output": _middle_output(runner, task, first),
        "peak_mb": _process_peak(device) / 1e6,
        "working_mb": None,
    }
    if device.type == "cpu" and name != "openvino":  # whose memory torch does not see
        # Built anew, so that buffers which are made once and then kept count too.
        working = peak_bytes(lambda: build(task._replace(steps=1)).sample(first), device)
        report["working_mb"] = (working + extension().cpu.scratch_bytes()) / 1e6
    return report


def exact_results(setting: Setting) -> dict[str, Any]:
    """What errors are measured against: eager diffusers in float32, without TF32."""
    task, noise = _task_and_noise(setting._replace(dtype=torch.float32), setting.batch_sizes[0])
    runner = eager(task)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        images = runner.sample(noise).cpu().numpy()
        return {"images": images, "output": _middle_output(runner, task, noise)}


def _task_and_noise(setting: Setting, size: int) -> tuple[Task, Tensor]:
    task = Task(open_model(setting).to(setting.device), setting.steps, setting.dtype)
    return task, _noise(task, size, setting.device)


def _noise(task: Task, size: int, device: torch.device) -> Tensor:
    assert task.model.shape is not None
    generator = torch.Generator().manual_seed(0)
    return torch.randn(size, *task.model.shape, generator=generator).to(device)


def _middle_output(runner: Runner, task: Task, x: Tensor) -> np.ndarray:
    t = torch.full((len(x),), len(task.model.schedule) // 2, device=x.device)
    return runner.predict(x, t).float().cpu().numpy()


def burst(size: int, device: torch.device) -> float:
    """Seconds a batch."""
    if device.type == "cuda":
        _calls[size]()  # a sampler keeps the graph of its last batch size only
    times = [_calls[size]()]
    while sum(times) < SHORTEST_BURST[device.type == "cuda"]:
        times.append(_calls[size]())
    return sum(times) / len(times)


def _process_peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
