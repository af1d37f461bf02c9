__lazy_modules__ = [
    "dualkern.bench.machine",
    "dualkern.ranks",
    "dualkern.sampling",
    "dualkern.sampling.job",
    "dualkern.storage",
]

import argparse
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..bench.machine import describe_backend, describe_device
from ..ranks import join_ranks
from ..sampling import Sampler, sample_to
from ..sampling.job import Throughput
from ..storage import NameTakenError
from .device import add_device_options, chosen_device
from .models import add_model_options, add_sampler_options, chosen_sampler


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "sample",
        help="draw images from a model",
        description="The same command continues an interrupted folder or .npz file.",
    )
    add = parser.add_argument
    add_model_options(parser, optional=True)
    add("--num", type=int, default=64, help="how many images (default: 64)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--out", type=Path, help="grid.png, samples.npz or a folder (default: a new samples*.png)")
    add("--overwrite", action="store_true", help="replace --out if it is a file that exists")
    add("--label", help="a class's name or index (default: the model's classes take turns)")
    add_sampler_options(parser)
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with chosen_device(options) as device:
        sampler = chosen_sampler(options, device)
        out, speed = _sample(sampler, options)
        if not join_ranks(device).leads:
            return
        if speed.drawn < options.num:
            print(f"{out} already had {options.num - speed.drawn} of its {options.num} images")
        if not speed.drawn:
            return
        print(f"Wrote {speed.drawn} images to {out} in {speed.seconds:.1f} s")
        print(
            f"{speed.images_per_second:.2f} images per second"
            f"{' after the first batch' if speed.first_batch_excluded else ''}, "
            f"{options.steps} {sampler.options['solver']} steps each, "
            f"on {describe_device(device)}; backend: {describe_backend(device)}"
        )


def _sample(sampler: Sampler, options: argparse.Namespace) -> tuple[Path, Throughput]:
    def into(out: Path, overwrite: bool) -> tuple[Path, Throughput]:
        job = sampler, out, options.num, options.seed, options.batch_size, overwrite
        return out, sample_to(*job, label=options.label, guidance=options.guidance)

    if options.out:
        return into(options.out, options.overwrite)
    names = (Path(f"samples-{n}.png" if n > 1 else "samples.png") for n in count(1))
    while True:
        with suppress(NameTakenError):  # by a command that is running beside this one
            return into(next(name for name in names if not name.exists()), overwrite=False)
