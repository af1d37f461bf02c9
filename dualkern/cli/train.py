__lazy_modules__ = ["dualkern.ranks", "dualkern.training", "tqdm"]

import argparse
import shlex
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..ranks import join_ranks
from ..training import Recipe, train, tune_process
from .device import add_device_options, chosen_device

# Recipe holds the defaults; options that are left out do not reach it.
_SETTINGS = {
    "preset": (str, "tiny (default), cifar10, faces64, imagenet128, or a diffusers config.json"),
    "prediction": (str, "dual (default), epsilon, sample, v_prediction or mean"),
    "learn_variance": (bool, "also predict the variance of each step, for the ddpm solver"),
    "schedule": (str, "linear (default), cosine or learned"),
    "size": (int, "scale and crop to this square (default: the images' size, or the network's)"),
    "dropout": (float, "(default: the network's)"),
    "init": (str, "start from this model's weights; an epsilon model becomes a dual one"),
    "freeze_encoder": (bool, "with --init, train the decoder alone"),
    "conditional": (bool, "learn classes, from sub-folders or the file's labels"),
    "label_dropout": (float, "the share of labels hidden, for guidance (default: 0.1)"),
    "flips": (bool, "mirror half of the images"),
    "steps": (int, "in all, counting those already taken (tiny: 10000)"),
    "batch_size": (int, "images a step, over all processes (tiny: 64)"),
    "learning_rate": (float, "Adam's, after the warm-up (tiny: 0.002)"),
    "warmup": (int, "steps over which the learning rate rises (tiny: 100)"),
    "gradient_clip": (float, "the largest norm (default: 1.0)"),
    "ema_decay": (float, "(tiny: 0.999)"),
    "objective": (str, "simple (default), vlb (the likelihood bound) or hybrid (both)"),
    "bound_weight": (float, "of the bound in the hybrid objective (default: 0.001)"),
    "weighting": (str, "of timesteps: balanced (default), uniform, paper or min-snr"),
    "precision": (str, "float32 (default), bfloat16 or float16"),
    "seed": (int, "(default: 0)"),
    "accumulate": (int, "take each batch in this many turns, to need less memory"),
    "compile": (bool, "run the network under torch.compile"),
    "workers": (int, "processes that read a large set (default: 4 beside a GPU, else 0)"),
    "log_every": (int, "steps to a line of metrics.jsonl (default: 50)"),
    "save_every": (int, "steps to a save, which also comes every 15 minutes (tiny: 500)"),
    "sample_every": (int, "steps to a grid of samples, or 0 for none (default: 1000)"),
    "tensorboard": (bool, "also log to RUN/tensorboard"),
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a dual-output model",
        description="The same command continues a run, and a larger --steps extends it.",
    )
    parser.add_argument("data", metavar="DATA", help="a folder of images, or an IDX, .npy or .npz")
    parser.add_argument("--out", required=True, type=Path, metavar="RUN", help="the run's folder")
    for name, (kind, text) in _SETTINGS.items():
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, default=argparse.SUPPRESS, help=text, **how)
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    recipe = Recipe(**{name: value for name, value in vars(options).items() if name in _SETTINGS})
    tune_process()
    with (
        chosen_device(options) as device,
        closing(train(options.data, options.out, recipe, device)) as steps,
    ):
        first, leads = next(steps, None), join_ranks(device).leads
        if first is None:
            outcome = f"{options.out} already has {recipe.steps} steps or more"
        else:
            shape = "×".join(map(str, first.model.shape or ()))
            outcome = f"Trained steps {first.step} to {recipe.steps} on images of {shape}"
            quiet = None if leads else True
            with tqdm(
                steps, shape, recipe.steps, initial=first.step, unit="step", disable=quiet
            ) as bar:
                for progress in bar:
                    if progress.metrics:
                        bar.set_postfix(loss=progress.metrics.get("total"), refresh=False)
    if leads:
        print(f"{outcome}. To see the result: dualkern sample {shlex.quote(str(options.out))}")
