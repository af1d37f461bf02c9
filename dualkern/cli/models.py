"""The options that name a model and its sampler, which several commands share."""

__lazy_modules__ = ["dualkern.models", "dualkern.models.sources", "dualkern.sampling", "torch"]

import argparse
from pathlib import Path

import torch

from ..models import DEFAULT_MODEL, Denoiser, load_tables
from ..models.sources import load_or_build
from ..sampling import Sampler

MODEL_HELP = "fashion-mnist, cifar10, a folder, a Hugging Face name, or file.py:factory"


def add_model_options(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    text = MODEL_HELP + " (default: fashion-mnist)" * optional
    parser.add_argument("model", nargs="?" if optional else None, metavar="MODEL", help=text)
    parser.add_argument(
        "--tables", metavar="FOLDER", help="what `tune` wrote for a factory's model"
    )


def add_sampler_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=10, help="network calls an image (default: 10)")
    add(
        "--solver",
        help="tuned, unipc, dpmpp-2m, ddim, ddpm or ddpm-large "
        "(default: tuned if the model has a table for these steps, else unipc)",
    )
    add(
        "--spacing",
        help="tapered, trailing, leading, linspace, quadratic or logsnr "
        "(default: tapered for unipc and dpmpp-2m, else trailing)",
    )
    add("--eta", type=float, default=0.0, help="DDIM's noise, from 0 (default) to 1")
    add("--guidance", type=float, default=1.0, help="classifier-free guidance (default: 1, none)")
    add("--gate", default="learned", help="learned (default), x, eps, mean or switch:T")
    add("--batch-size", type=int, default=32, help="(default: 32)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="the network's precision")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="run the network under torch.compile, which takes minutes to set up",
    )


def chosen_model(options: argparse.Namespace) -> Denoiser:
    model = load_or_build(options.model or DEFAULT_MODEL)
    if options.tables:
        load_tables(model, options.tables)
    return model


def chosen_sampler(options: argparse.Namespace, device: torch.device) -> Sampler:
    return Sampler(
        *(chosen_model(options), options.steps, options.solver, options.spacing, options.eta),
        device=device,
        dtype=options.dtype and getattr(torch, options.dtype),
        compile=options.compile,
        gate=options.gate,
    ).for_guidance(options.guidance)


def folder_for(model: str, suffix: str) -> str:
    """A name in the working folder, for output that was given none."""
    return f"{Path(model.rpartition(':')[2]).resolve().name}-{suffix}"
