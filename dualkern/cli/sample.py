import argparse
from itertools import count
from pathlib import Path
from typing import Any

from .device import add_device_options, chosen_device


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "sample",
        help="draw images from a model",
        description="The same command continues an interrupted folder or .npz file.",
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder, a Hugging Face name, or file.py:factory (default: fashion-mnist)",
    )
    add("--num", type=int, default=64, help="how many images (default: 64)")
    add("--steps", type=int, default=20, help="network calls an image (default: 20)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--out", type=Path, help="grid.png, samples.npz or a folder (default: a new samples*.png)")
    add("--overwrite", action="store_true", help="replace --out if it is a file that exists")
    add("--label", help="a class's name or index (default: the model's classes take turns)")
    add("--guidance", type=float, default=1.0, help="classifier-free guidance (default: 1, none)")
    add("--solver", default="ddim", help="ddim (default), ddpm, ddpm-large or dpmpp-2m")
    add("--spacing", default="trailing", help="trailing, leading, linspace, quadratic or logsnr")
    add("--eta", type=float, default=0.0, help="DDIM's noise, from 0 (default) to 1")
    add("--batch-size", type=int, default=32, help="(default: 32)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="the network's precision")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="run the network under torch.compile (default: on CUDA)",
    )
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import torch

    from ..bench.machine import describe_backend, describe_device
    from ..models.sources import DEFAULT_MODEL, load_or_build
    from ..ranks import join_ranks
    from ..sampling import Sampler
    from ..sampling.job import sample_to

    names = (Path(f"samples-{n}.png" if n > 1 else "samples.png") for n in count(1))
    out = options.out or next(name for name in names if not name.exists())
    with chosen_device(options) as device:
        sampler = Sampler(
            load_or_build(options.model or DEFAULT_MODEL),
            *(options.steps, options.solver, options.spacing, options.eta),
            device=device,
            dtype=options.dtype and getattr(torch, options.dtype),
            compile=options.compile,
        )
        speed = sample_to(
            *(sampler, out, options.num, options.seed, options.batch_size, options.overwrite),
            label=options.label,
            guidance=options.guidance,
        )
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
            f"{options.steps} {options.solver} steps each, on {describe_device(device)}; "
            f"backend: {describe_backend(device)}"
        )
