"""The --device and --backend options that several commands share."""

__lazy_modules__ = ["dualkern.backends", "dualkern.ranks", "dualkern.training.process", "torch"]

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ..backends import open_backend, use_backend
from ..ranks import own_device
from ..training.process import claim_threads


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: cuda if there is one)")
    parser.add_argument("--backend", help="reference, cpu, cuda or triton (default: the fastest)")


@contextmanager
def chosen_device(options: argparse.Namespace) -> Iterator[torch.device]:
    """The device, with the chosen backend in force."""
    claim_threads()
    device = own_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with use_backend(options.backend) if options.backend else nullcontext():
        open_backend(options.backend, device)
        yield device
