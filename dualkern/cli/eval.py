__lazy_modules__ = [
    "dualkern.evaluation",
    "dualkern.models.sources",
    "dualkern.schedule",
    "dualkern.storage",
    "torch",
]

import argparse
from pathlib import Path
from typing import Any

import torch

from ..evaluation import Extractor, evaluate
from ..models.sources import names_a_model
from ..schedule import check_count
from ..storage import write_json
from .device import add_device_options, chosen_device
from .eval_bound import add_bound_options, run_bound
from .models import add_model_options, add_sampler_options, chosen_sampler


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="score a model, or saved images, against a data set",
        description="FID, KID, precision and recall, for which MODEL may also be a folder or file "
        "of images; or, with --bound, bits per dimension.",
    )
    add_model_options(parser)
    add = parser.add_argument
    add("--data", required=True, help="a folder or file of images, or a .npz file of mu and sigma")
    add("--num", type=int, help="samples (default: 10000 from a model, or all saved images)")
    add("--data-num", type=int, help="a fixed random part of the data (default: all)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--extractor", default="inception", help="inception (default), dinov2 or timm:NAME")
    add("--weights", help="the extractor's weights, in place of downloading them")
    add("--extractor-size", type=int, help="its input's side (default: its own)")
    add("--extractor-dtype", choices=["float32", "bfloat16"], default="float32")
    add("--jpeg", action="store_true", help="compress the samples, to match data stored as JPEG")
    add("--json", type=Path, metavar="FILE", help="write the scores and their settings")
    add("--overwrite", action="store_true", help="replace --json and --plot if they exist")
    add_sampler_options(parser)
    add_device_options(parser)
    add_bound_options(parser)
    parser.set_defaults(run=run, default_of=parser.get_default)


def run(options: argparse.Namespace) -> None:
    if options.bound:
        run_bound(options)
    elif options.plot or options.bound_steps is not None:
        raise ValueError("--plot and --bound-steps need --bound")
    else:
        _run_scores(options)


def _run_scores(options: argparse.Namespace) -> None:
    Path(options.data).expanduser().stat()  # before the extractor is downloaded
    if options.num is not None:
        check_count(options.num, "num")
    with chosen_device(options) as device:
        samples = chosen_sampler(options, device) if names_a_model(options.model) else options.model
        dtype = getattr(torch, options.extractor_dtype)
        result = evaluate(
            *(samples, options.data),
            Extractor(options.extractor, options.weights, options.extractor_size, dtype, device),
            **{name: vars(options)[name] for name in ("num", "data_num", "seed", "batch_size")},
            guidance=options.guidance,
            jpeg=options.jpeg,
        )
    print(f"FID {result['fid']:.2f}")
    if result["kid"] is not None:
        print(f"KID × 1000 {1000 * result['kid']:.2f} ± {1000 * result['kid_error']:.2f}")
        print(f"Precision {result['precision']:.3f}\nRecall {result['recall']:.3f}")
    for part in ("samples", "data", "extractor"):
        settings = (f"{name} {value}" for name, value in result[part].items() if value is not None)
        print(f"{part.capitalize()}: {', '.join(settings)}")
    if options.json:
        write_json(options.json, result)
