"""`dualkern eval --bound`."""

__lazy_modules__ = ["dualkern.evaluation.bound_report", "dualkern.storage"]

import argparse
from pathlib import Path

from ..evaluation.bound_report import PLOT_SUFFIXES, TERMS, evaluate_bound, plot_bound
from ..storage import write_json
from .device import chosen_device
from .models import chosen_model

_USED = {"model", "data", "num", "data_num", "seed", "batch_size", "device", "backend"}
_USED |= {"bound", "bound_steps", "json", "plot", "overwrite"}


def add_bound_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the likelihood bound").add_argument
    add("--bound", action="store_true", help="the data's bits per dimension, in place of FID")
    add("--bound-steps", type=int, help="estimate it from this many timesteps (default: use all)")
    add("--plot", type=Path, metavar="FILE", help="draw each timestep's term: .png, .svg or .pdf")


def run_bound(options: argparse.Namespace) -> None:
    for name, value in vars(options).items():
        if name not in _USED and value != options.default_of(name):
            flag = "--" + name.replace("_", "-")
            remedy = "use --bound-steps" if name == "steps" else "leave it out"
            raise ValueError(f"{flag} does not apply to --bound; {remedy}")
    if options.plot and options.json and options.plot.resolve() == options.json.resolve():
        raise ValueError("--plot and --json must be different files")
    if options.plot and options.plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(PLOT_SUFFIXES)}; got {options.plot}")
    with chosen_device(options) as device:
        result = evaluate_bound(
            *(chosen_model(options).to(device), options.data, options.bound_steps),
            num=options.num if options.data_num is None else options.data_num,
            seed=options.seed,
            batch_size=options.batch_size,
        )
    spread = "" if result["error"] is None else f" ± {result['error']:.3f}"
    print(f"Bound {result['total']:.3f}{spread} bits per dimension")
    print(", ".join(f"{name} {result[name]:.4g}" for name in TERMS[1:]).capitalize())
    drawn = result["timestep_error"]
    steps = f"{result['model']['steps']} timesteps each"
    print(
        f"{result['data']['num']} images of {result['data']['name']}, "
        + (f"all {steps}" if drawn is None else f"{steps}, which account for ± {drawn:.3f}")
    )
    if options.json:
        write_json(options.json, result)
    if options.plot:
        plot_bound({options.model: result}, options.plot)
