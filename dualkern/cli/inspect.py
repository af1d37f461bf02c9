__lazy_modules__ = ["dualkern.evaluation", "dualkern.models"]

import argparse
from typing import Any

from ..evaluation import inspect
from ..models import DEFAULT_MODEL
from .device import add_device_options, chosen_device
from .models import add_model_options, chosen_model, folder_for


def add_to(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="draw a model's gate, errors and estimates")
    add_model_options(parser, optional=True)
    add = parser.add_argument
    add("--out", metavar="FOLDER", help="a new folder (default: the model's name, then -figures)")
    add("--data", help="images to take each head's error on (default: the model's own samples)")
    add("--num", type=int, default=16, help="runs to draw (default: 16)")
    add("--steps", type=int, default=20, help="DDIM steps a run (default: 20)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    name = options.model or DEFAULT_MODEL
    out = options.out or folder_for(name, "figures")
    with chosen_device(options) as device:
        written = inspect(
            *(chosen_model(options).to(device), out, options.data),
            **{name: vars(options)[name] for name in ("num", "steps", "seed")},
            title=name,
        )
    print(f"Wrote {', '.join(path.name for path in written)} to {out}")
