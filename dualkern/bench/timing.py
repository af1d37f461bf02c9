"""The one timing function."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

ROUNDS = 11


class Timing(NamedTuple):
    median_us: float
    spread: float  # interquartile range over the median


def time_interleaved(
    variants: Mapping[str, Callable[[], Any]], device: torch.device, seconds: float
) -> dict[str, Timing]:
    """Time bursts of calls, the variants taking turns so that drift falls on all alike.

    Calls run back to back on the same inputs, so host overhead counts and caches are warm.
    """
    share = seconds / (ROUNDS * len(variants))
    counts = {}
    for name, call in variants.items():
        _burst(call, 1, device)  # compiles
        counts[name] = max(1, round(share / _burst(call, 2, device)))
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, call in variants.items():
            samples[name].append(_burst(call, counts[name], device))
    return {name: summarize(times) for name, times in samples.items()}


def summarize(seconds: Sequence[float]) -> Timing:
    low, middle, high = statistics.quantiles(seconds, method="inclusive")
    return Timing(middle * 1e6, (high - low) / middle)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _burst(call: Callable[[], Any], count: int, device: torch.device) -> float:
    call()  # clears away what the previous variant left in caches and in the allocator
    return seconds_a_call(call, count, device)


def seconds_a_call(call: Callable[[], Any], count: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / count
