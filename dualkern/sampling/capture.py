"""Recording a step as a CUDA graph."""

import warnings
from collections.abc import Callable
from functools import cache

import torch


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Runs `step` twice on the way. Raises RuntimeError if it cannot be captured."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        # The outer stream context also restores the stream when ending a capture fails.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            step()  # compiles, tunes and allocates, which a capture forbids
            _run_without_synchronising(step)
            # Other threads, such as a loader's, may go on using the GPU.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                step()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _run_without_synchronising(step: Callable[[], None]) -> None:
    """Finds most steps that cannot be captured, without the wreckage of a failed capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)
