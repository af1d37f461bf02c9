"""Small runs in the working folder that conftest.py fills."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import dualkern as dk
from dualkern.storage.tensors import read_record

PATTERN = np.kron([[255, 0], [0, 255]], np.ones((4, 4))).astype(np.uint8)
NETWORK = {
    "sample_size": 8,
    "block_out_channels": [8, 8],
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
SETTINGS = {"preset": "net.json", "batch_size": 4, "warmup": 3, "log_every": 4}
# With every source of randomness, and every file.
EVERYTHING = {"dropout": 0.1, "flips": True, "conditional": True, "sample_every": 10}
VARIATIONAL = {"learn_variance": True, "schedule": "learned"}


def steps_of(out, steps, data="data.npz", device="cpu", **changes):
    return dk.train(data, out, dk.Recipe(steps=steps, **SETTINGS | changes), device)


def finish(out, steps, data="data.npz", **changes):
    """The loss of each step that was still to be taken."""
    return [progress.loss.total.item() for progress in steps_of(out, steps, data, **changes)]


def command(out, steps, **changes):
    words = ["train", "data.npz", "--out", out, "--steps", str(steps), "--device", "cpu"]
    for name, value in (SETTINGS | changes).items():
        words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


def saved_step(run):
    return read_record(Path(run, "checkpoint.safetensors"), 1)["step"]


def state(run, part=""):
    tensors = sorted(load_file(Path(run, "checkpoint.safetensors")).items())
    return torch.cat([x.flatten().float() for name, x in tensors if name.startswith(part)])


def logged(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
