"""What a figure was measured on."""

import platform
import re
from pathlib import Path
from typing import Any

import torch

from ..backends import default_backend, extension, requested


def describe_backend(device: torch.device) -> str:
    name = requested.get() or default_backend(device)
    return f"cpu (C++, {extension().cpu.instruction_sets()[0]})" if name == "cpu" else name


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": describe_device(device),
        "backend": describe_backend(device),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
