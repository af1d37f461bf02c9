import argparse
import signal
from contextlib import closing
from typing import Any

from .device import add_device_options, chosen_device

# Recipe holds the defaults; options that are left out do not reach it.
_SETTINGS = {
    "preset": (str, "the network (default: tiny)"),
    "size": (int, "scale and crop to this square (default: the data's size)"),
    "steps": (int, "(default: 10000)"),
    "batch_size": (int, "(default: 64)"),
    "learning_rate": (float, "Adam's, after the warm-up (default: 0.002)"),
    "warmup": (int, "steps over which the learning rate rises (default: 100)"),
    "ema_decay": (float, "(default: 0.999)"),
    "prediction": (str, "dual (default), epsilon, sample, v_prediction or mean"),
    "weighting": (str, "of timesteps: uniform (default), balanced, paper or min-snr"),
    "seed": (int, "(default: 0)"),
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a dual-output model")
    parser.add_argument("data", metavar="DATA", help="8-bit images in an IDX, .npy or .npz file")
    parser.add_argument("--out", required=True, metavar="RUN", help="a new folder for the model")
    for name, (kind, text) in _SETTINGS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=kind, default=argparse.SUPPRESS, help=text)
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..training import Recipe, train
    from ..training.loop import LOG_EVERY

    recipe = Recipe(**{name: value for name, value in vars(options).items() if name in _SETTINGS})
    # Being told to stop saves the model, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        chosen_device(options) as device,
        closing(train(options.data, options.out, recipe, device)) as steps,
        tqdm(total=recipe.steps, unit="step", disable=None, delay=1) as bar,
    ):
        for progress in steps:
            if progress.step % LOG_EVERY == 0:
                bar.set_postfix(loss=float(progress.loss.total), refresh=False)
            bar.update()
    print(f"Trained {recipe.steps} steps. To see the result: dualkern sample {options.out}")
