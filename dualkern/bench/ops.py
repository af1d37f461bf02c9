"""Times the ops beside their peers and judges them against the speed target."""

from typing import Any

import torch

from .cases import Case, variants
from .timing import time_interleaved

TIMES_COMPILE, WITHIN_COPY, GPU_BANDWIDTH_SHARE = 2.0, 1.3, 0.85


def measure(case: Case, device: torch.device, seconds: float = 1.0) -> dict[str, Any]:
    calls = variants(case, device)
    error = _relative_error(calls["dualkern"](), calls["compile"]())
    timings = time_interleaved(calls, device, seconds)
    us = {name: timing.median_us for name, timing in timings.items()}
    speedup, over_copy = us["compile"] / us["dualkern"], us["dualkern"] / us["copy"]

    # Where twice torch.compile would outrun a copy, staying near the copy is the target.
    memory_bound = us["compile"] / TIMES_COMPILE < us["copy"]
    met = speedup >= TIMES_COMPILE or (memory_bound and over_copy <= WITHIN_COPY)
    if device.type == "cuda":
        cached = case.bytes_moved() <= torch.cuda.get_device_properties(device).L2_cache_size
        met = met and (cached or 1 / over_copy >= GPU_BANDWIDTH_SHARE)
    return {
        **case._asdict(),
        "us": {name: round(value, 1) for name, value in us.items()},
        "gb_per_s": {name: round(case.bytes_moved() / x / 1e3, 2) for name, x in us.items()},
        "spread": {name: round(timing.spread, 2) for name, timing in timings.items()},
        "times_compile": round(speedup, 2),
        "over_copy": round(over_copy, 2),
        "error": float(f"{error:.2g}"),
        "target_met": met,
    }


def _relative_error(ours: Any, theirs: Any) -> float:
    if isinstance(ours, tuple):
        return max(map(_relative_error, ours, theirs))
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())
