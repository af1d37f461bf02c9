"""Recording work as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_capturing = threading.RLock()  # all captures on a device share a stream
_SYNCHRONISED = "called a synchronizing CUDA operation"
_CALLS_TIMED, _REPLAYS_TIMED = 8, 5

# True for work that a graph will replay, where Python's time is free and launches are not.
is_replayed: ContextVar[bool] = ContextVar("dualkern replayed", default=False)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    """Runs `step` twice on the way. Raises RuntimeError if it cannot be captured."""
    token = is_replayed.set(True)
    try:
        with _on_capture_stream(device):
            step()  # compiles, tunes and allocates, which a capture forbids
            _run_without_synchronising(step)
            torch.cuda.empty_cache()  # a graph has memory of its own, and cannot use what is cached
            return _record(step, device)
    finally:
        is_replayed.reset(token)


def microseconds_in_a_graph(call: Callable[[], object], device: torch.device) -> float:
    """The device's time for a call that has run before, without the host's."""
    with _on_capture_stream(device):
        call()
        graph = _record(lambda: [call() is None for _ in range(_CALLS_TIMED)], device)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS_TIMED + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / _CALLS_TIMED


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    with _capturing:
        stream, callers = _capture_stream(device), torch.cuda.current_stream(device)
        stream.wait_stream(callers)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                yield
        finally:
            callers.wait_stream(stream)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _record(step: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # Other threads, such as a loader's, may go on using the GPU.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        step()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _clear_failed_capture(pool, device)
            raise
    return graph


def _clear_failed_capture(pool: Any, device: torch.device) -> None:
    """Torch 2.11 leaves its allocator and its generator believing that the capture goes on."""
    with suppress(RuntimeError):  # later versions have done this already
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    graph, marker = torch.cuda.CUDAGraph(), torch.zeros((), device=device)
    graph.capture_begin(capture_error_mode="thread_local")
    marker.zero_()
    graph.capture_end()


def _run_without_synchronising(step: Callable[[], object]) -> None:
    """Finds most steps that cannot be captured, before they break a capture.

    Torch's mode holds for the whole process, so it only warns, and other threads are not judged.
    """
    before, thread, waits = torch.cuda.get_sync_debug_mode(), threading.get_ident(), []
    show = warnings.showwarning

    def notice(message: Warning | str, *details: Any) -> None:
        if _SYNCHRONISED not in str(message):
            show(message, *details)
        elif threading.get_ident() == thread:
            waits.append(message)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _SYNCHRONISED)
        warnings.showwarning = notice  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if waits:
        raise RuntimeError(f"the step {_SYNCHRONISED}")
