__lazy_modules__ = ["dualkern.fitting", "dualkern.models.files"]

import argparse
from typing import Any

from ..fitting import tune
from ..models.files import can_save
from .device import add_device_options, chosen_device
from .models import add_model_options, chosen_model, folder_for


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="fit a model's own solver for a few steps",
        description="Fits a table and its timesteps to a many-step solve. It needs no data, "
        "but with --data it goes on to make the samples look like that data.",
    )
    add_model_options(parser)
    add = parser.add_argument
    add("--steps", type=int, nargs="+", required=True, help="one number of steps, or several")
    add(
        "--out",
        metavar="FOLDER",
        help="a new folder, or one that holds this model (default: the model's name, then -tuned)",
    )
    add("--overwrite", action="store_true", help="replace the folder's tables for these steps")
    add("--guidance", type=float, default=1.0, help="the scale to fit for (default: 1, none)")
    add("--data", help="a folder or file of images to match in the last step")
    add("--jpeg", action="store_true", help="compress the samples, to match data stored as JPEG")
    add("--detail", type=float, default=1.0, help="fine detail's strength to aim at (default: 1)")
    add("--num", type=int, default=32, help="noises to fit on (default: 32)")
    add("--trials", type=int, default=8, help="lists of timesteps to try (default: 8)")
    add("--rounds", type=int, default=2, help="fits of all steps at once (default: 2)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--batch-size", type=int, default=32, help="(default: 32)")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = options.out or folder_for(options.model, "tuned")
    names = "guidance", "data", "jpeg", "detail", "num", "trials", "rounds", "seed"
    settings = {name: vars(options)[name] for name in (*names, "batch_size", "overwrite")}
    with chosen_device(options) as device:
        model = chosen_model(options).to(device)
        tables = tune(model, options.steps, out, **settings)
    for steps, table in tables.items():
        record = table.record
        print(f"{steps} steps, at t = {', '.join(map(str, table.timesteps))}")
        print(
            f"  Against {record['teacher_steps']} steps, on {record['held_out']} held-out noises:"
        )
        for name in ("distance", "squared_error"):
            tuned, untuned = record[name]["tuned"], record[name]["untuned"]
            print(f"  {name.replace('_', ' ')} {tuned:.3g} tuned, {untuned:.3g} untuned")
        if match := record.get("match"):
            before, after, verdict = match["before"], match["after"], match["kept"]
            print(
                f"  Then matched to the data: gap {before:.3g} before, {after:.3g} after, on "
                f"{match['held_out']} held-out noises{'' if verdict else ', so that was undone'}"
            )
    kept = [steps for steps, table in tables.items() if table.record["better"]]
    if not kept:
        raise RuntimeError("no table beat the untuned solver, so none was written; try fewer steps")
    source = out if can_save(model) else f"{options.model} --tables {out}"
    guidance = "" if options.guidance == 1 else f" --guidance {options.guidance}"
    print(f"To use it: dualkern sample {source} --steps {kept[0]}{guidance}")
