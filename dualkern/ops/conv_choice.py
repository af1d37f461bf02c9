"""Chooses a convolution's GPU kernel by proof: each is checked against torch's, and then timed.

The fastest right one is kept in Triton's cache, so a later run starts at once with the same bits.
"""

import hashlib
import json
import math
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from ..backends import FallbackWarning
from ..backends.layers import Filter, Window, new_tensor
from ..backends.triton import conv, pack, tilings
from ..backends.triton.conv import ConvCall, Tiling
from ..graphs import microseconds_in_a_graph
from .conv import convolve_in_torch

_RECORD = "convolution.json"


class ConvShape(NamedTuple):
    """All that a choice depends on, but for the card."""

    image: tuple[int, ...]
    outputs: int
    size: int
    window: Window
    shortcuts: tuple[int, ...]  # their channels
    residual: bool
    dtype: torch.dtype


class Trial(NamedTuple):
    tiling: Tiling | None  # None stands for torch's own kernels
    microseconds: float = math.inf
    fault: str = ""


@cache
def choose(shape: ConvShape, device: torch.device) -> Tiling | None:
    """Runs kernels and waits for them, so the first call for a shape cannot be captured."""
    store = get_cache_manager(_key(shape, device))
    if path := store.get_file(_RECORD):
        fields = json.loads(Path(path).read_text())
        return fields and Tiling(*fields)
    results = trials(shape, device)
    for tiling, _, fault in results:
        if fault:
            warnings.warn(f"{tiling} was dropped for {shape}: {fault}", FallbackWarning, 2)
    best = min(results, key=lambda trial: trial.microseconds).tiling
    store.put(json.dumps(best), _RECORD)
    return best


@torch.no_grad()
def trials(shape: ConvShape, device: torch.device) -> list[Trial]:
    """Torch's kernels, and then each of ours that fits the card, on random operands."""
    with torch.autocast(device.type, enabled=False):
        call, in_torch = example(shape, device)
        wanted = in_torch()
        results = [Trial(None, microseconds_in_a_graph(in_torch, device))]
        candidates = tilings.candidates(call)
        if device.type == "cuda":
            with torch.cuda.device(device):
                conv.compile_together(call, candidates)
        for tiling in candidates:
            if trial := _try(call, tiling, wanted):
                results.append(trial)
    torch.cuda.empty_cache()  # or each timed graph's memory would stay reserved
    return results


def _try(call: ConvCall, tiling: Tiling, wanted: Tensor) -> Trial | None:
    call.out.fill_(torch.nan)
    try:
        conv.run(call, tiling)
    except OutOfResources:
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in many ways
        return Trial(tiling, fault=f"{type(error).__name__}: {error}")
    # The largest error, since a mean would hide a wrong border. TF32 has float16's precision.
    gap = float((call.out - wanted).abs().max() / wanted.abs().max())
    if not gap <= 3 * max(torch.finfo(wanted.dtype).eps, torch.finfo(torch.float16).eps):
        return Trial(tiling, fault=f"its result is off by {gap:.1e}")
    return Trial(tiling, microseconds_in_a_graph(partial(conv.run, call, tiling), wanted.device))


def example(shape: ConvShape, device: torch.device) -> tuple[ConvCall, Callable[[], Tensor]]:
    """A call on random operands, and the same in torch. The global generator is left alone."""
    generator = torch.Generator(device).manual_seed(0)
    like = torch.empty(0, dtype=shape.dtype, device=device)

    def random(*sizes: int, std: float = 1.0) -> Tensor:
        return new_tensor(sizes, like).normal_(0, std, generator=generator)

    def random_filter(inputs: int, size: int) -> Filter:
        weight = random(shape.outputs, inputs, size, size, std=inputs**-0.5 / size)
        return Filter(weight, random(1, shape.outputs)[0])

    image, filter = random(*shape.image), random_filter(shape.image[1], shape.size)
    batch, sides = len(image), shape.window.output_size(image, shape.size)
    shortcuts = tuple(random(batch, channels, *sides) for channels in shape.shortcuts)
    shortcut = random_filter(sum(shape.shortcuts), 1) if shortcuts else None
    residual = random(batch, shape.outputs, *sides) if shape.residual else None

    def in_torch() -> Tensor:
        added = residual
        if shortcut is not None:
            added = convolve_in_torch(shortcuts, shortcut, Window(), None, 1.0)
        return convolve_in_torch([image], filter, shape.window, added, 1.0)

    packed = pack.packed([filter], shortcut, shape.window.upsample, shape.dtype)
    pack.Packer([packed])()
    out = new_tensor((batch, shape.outputs, *sides), like)
    operands = image, shortcuts, packed.weight, packed.bias, shape.size, shape.window, residual
    return ConvCall(*operands, 1.0, out, conv.new_arrivals(device)), in_torch


def _key(shape: ConvShape, device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    facts: Any = shape, card, torch.__version__, triton.__version__, _source_of_the_kernels()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@cache
def _source_of_the_kernels() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(conv.__file__).parent.glob("*.py"))]
