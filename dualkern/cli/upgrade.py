__lazy_modules__ = ["dualkern.fitting", "dualkern.models.sources"]

import argparse
from typing import Any

from ..fitting import upgrade
from ..models.sources import is_factory, load_or_build
from .device import add_device_options, chosen_device
from .models import MODEL_HELP, folder_for


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "upgrade",
        help="give a pretrained U-Net an x0 head and a gate",
        description="Fits a small adapter to a frozen epsilon or v U-Net.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--data", help="images like those it was trained on (default: its own samples)")
    add("--out", metavar="FOLDER", help="a new folder (default: the model's name, then -dual)")
    add("--num", type=int, default=1600, help="noised images to fit on (default: 1600)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = options.out or folder_for(options.model, "dual")
    with chosen_device(options) as device:
        model = load_or_build(options.model) if is_factory(options.model) else options.model
        upgrade(model, options.data, out, num=options.num, seed=options.seed, device=device)
    print(f"Wrote the adapter to {out}. To fit a solver to it: dualkern tune {out} --steps 5")
