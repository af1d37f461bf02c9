"""Sampling throughput beside the peers, with the same weights and the same noise."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from ..backends import requested
from ..sampling import Sampler
from ..schedule import check_count
from . import sample_worker as worker
from . import samplers
from .machine import describe_machine
from .row_processes import RowProcesses
from .timing import summarize

SET_UP_SHARE, FEWEST_ROUNDS, MOST_ROUNDS = 0.75, 2, 15


def measure(
    model: str,
    batch_sizes: Sequence[int] = (16,),
    dtype: torch.dtype = torch.float32,
    peers: Sequence[str] | None = None,
    seconds: float = 180.0,
    *,
    steps: int = 4,
    size: tuple[int, int] | None = None,
    device: torch.device | str = "cpu",
    announce: Callable[[str], object] = lambda name: None,
) -> dict[str, Any]:
    """Time every row at each batch size and at 1, in turns, for `seconds` in all.

    A row that fails, or is not ready in time, is listed under "skipped" with the reason.
    """
    start, device = time.monotonic(), torch.device(device)
    rows = _chosen_rows(peers, device)
    for batch_size in batch_sizes:
        check_count(batch_size, "batch_size")
    if not seconds > 0:
        raise ValueError(f"seconds must be above 0; got {seconds}")
    sizes = tuple(dict.fromkeys([*batch_sizes, 1]))
    setting = worker.Setting(
        model, size, sizes, steps, dtype, device, requested.get(), torch.get_num_threads()
    )
    denoiser = worker.open_model(setting)
    Sampler(denoiser, steps, "ddim", "leading", dtype=dtype)  # refuses bad settings at once

    found, skipped = {}, {}
    with TemporaryDirectory() as logs, ExitStack() as stack:
        ready: dict[str, RowProcesses] = {}
        for wave in _waves(list(rows), device):
            announce(", ".join(wave))
            begun = {
                name: stack.enter_context(RowProcesses(name, rows[name], setting, Path(logs)))
                for name in wave
            }
            for name, row in begun.items():
                # Without these two there is nothing to report, so they may overrun.
                needed = name in ("dualkern", "eager")
                try:
                    found[name] = row.report(None if needed else start + SET_UP_SHARE * seconds)
                    ready[name] = row
                except Exception as error:
                    if needed:
                        raise
                    skipped[name] = row.reason(error)
                    row.stop()
        exact = ready["eager"].exact_results()
        announce("timing")
        times = _take_turns(ready, sizes, start + seconds)

    results = {name: _row(found[name], exact, times[name]) for name in ready}
    return {
        "machine": describe_machine(device),
        **{"model": model, "shape": denoiser.shape, "steps": steps},
        "dtype": str(dtype).removeprefix("torch."),
        "rounds": len(times["dualkern"][1]),
        "rows": results,
        "skipped": skipped,
        "against_fastest_peer": {str(n): _lead(results, str(n)) for n in sizes},
    }


def _chosen_rows(peers: Sequence[str] | None, device: torch.device) -> dict[str, Any]:
    on_cuda = device.type == "cuda"
    ours = samplers.OURS_ON_CUDA if on_cuda else samplers.OURS
    known = samplers.PEERS_ON_CUDA if on_cuda else samplers.PEERS
    if unknown := set(peers or ()) - set(known):
        raise ValueError(f"peers on {device.type} are {', '.join(known)}; got {min(unknown)!r}")
    chosen = {name: build for name, build in known.items() if peers is None or name in peers}
    return {"dualkern": ours["dualkern"], "eager": known["eager"]} | chosen | ours


def _waves(names: list[str], device: torch.device) -> list[list[str]]:
    """The rows that are set up at the same time. Beside a GPU there are cores to spare."""
    return [names[:1], names[1:]] if device.type == "cuda" else [[name] for name in names]


def _take_turns(
    rows: dict[str, RowProcesses], sizes: Sequence[int], deadline: float
) -> dict[str, dict[int, list[float]]]:
    times: dict[str, dict[int, list[float]]] = {name: {n: [] for n in sizes} for name in rows}
    for done in range(1, MOST_ROUNDS + 1):
        began = time.monotonic()
        for size in sizes:
            for name, row in rows.items():
                time.sleep(0.02)  # until the last row's threads stop spinning
                times[name][size].append(row.burst(size))
        if done >= FEWEST_ROUNDS and 2 * time.monotonic() - began > deadline:
            break
    return times


def _row(
    found: dict[str, Any], exact: dict[str, Any], times: dict[int, list[float]]
) -> dict[str, Any]:
    def error(name: str) -> float:
        return float(np.linalg.norm(found[name] - exact[name]) / np.linalg.norm(exact[name]))

    timings = {size: summarize(seconds) for size, seconds in times.items()}
    return {
        "images_per_s": {str(n): 1e6 * n / timing.median_us for n, timing in timings.items()},
        "spread": {str(n): timing.spread for n, timing in timings.items()},
        "latency_ms": timings[1].median_us / 1000,
        "set_up_s": max(0, found["first_batch_s"] - timings[len(found["images"])].median_us / 1e6),
        **{name: found[name] for name in ("peak_mb", "working_mb")},
        "network_error": error("output"),
        "image_error": error("images"),
    }


def _lead(results: dict[str, Any], size: str) -> dict[str, Any]:
    speeds = {name: row["images_per_s"][size] for name, row in results.items()}
    peer = max(
        (name for name in speeds if name not in samplers.OURS_ON_CUDA), key=speeds.__getitem__
    )
    return {"peer": peer, "ratio": speeds["dualkern"] / speeds[peer]}
