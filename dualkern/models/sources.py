"""Finds a model by its name."""

import re
import runpy
from os import PathLike
from pathlib import Path

from ..schedule import Schedule
from ..storage import half_filled
from .denoiser import Denoiser
from .files import MANIFEST, load_tables, read_model
from .hub import fetch
from .pipeline_folder import read_pipeline
from .tables import TABLES, table_paths

BUNDLED = Path(__file__).parent / "bundled"
DEFAULT_MODEL = "fashion-mnist"


def load(
    source: str | PathLike[str] = DEFAULT_MODEL,
    schedule: Schedule | None = None,
    prediction: str | None = None,
) -> Denoiser:
    """Open a bundled model, a model or run folder, or a Hugging Face repository.

    The model is on the CPU, in eval mode. Only JSON and safetensors are read: no code runs.
    `schedule` and `prediction` are for a diffusers folder, such as a bare U-Net's.
    """
    folder = _locate(source)
    if half_filled(folder):
        raise ValueError(f"{folder} was only partly saved; repeat the command that wrote it")
    if [entry.name for entry in folder.glob("[!.]*")] == [TABLES]:
        raise ValueError(f"{folder} holds tables alone; name their model, and give it as --tables")
    if not (folder / MANIFEST).exists():
        model = read_pipeline(folder, schedule, prediction)
    elif schedule is None and prediction is None:
        model = read_model(folder, load)
    else:
        raise ValueError(f"{source} has its own schedule and prediction; leave those out")
    if table_paths(folder):
        load_tables(model, folder)
    return model.eval()


def lasting_name(source: str | PathLike[str]) -> str:
    """A name that `load` resolves alike from any working folder."""
    path = Path(source).expanduser()
    is_folder = path.is_dir() and not (isinstance(source, str) and source in _bundled_names())
    return str(path.resolve() if is_folder else source)


def _bundled_names() -> list[str]:
    return sorted(folder.name for folder in BUNDLED.iterdir() if folder.is_dir())


def is_factory(source: str) -> bool:
    return source.rpartition(":")[0].endswith(".py")


def names_a_model(source: str) -> bool:
    """False for a file, or a folder without a model's files, such as one of images."""
    path = Path(source).expanduser()
    marks = MANIFEST, "model_index.json", "unet/config.json", "scheduler_config.json", TABLES
    return (
        source in _bundled_names() or not path.exists() or any((path / m).exists() for m in marks)
    )


def load_or_build(source: str) -> Denoiser:
    """As `load`, and for commands also `file.py:factory`, a function that returns a Denoiser."""
    if not is_factory(source):
        return load(source)
    file, _, name = source.rpartition(":")
    factory = runpy.run_path(file).get(name)
    if not callable(factory):
        raise ValueError(f"{file} has no function named {name!r}")
    if not isinstance(model := factory(), Denoiser):
        raise TypeError(f"{source} must return a dualkern.Denoiser; got {type(model).__name__}")
    return model


def _locate(source: str | PathLike[str]) -> Path:
    bundled = _bundled_names()
    # A bundled name comes first, since a data set's folder may well share it.
    if isinstance(source, str) and source in bundled:
        return BUNDLED / source
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    missing = f"{source} is not a folder or a bundled model ({', '.join(bundled)})"
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise FileNotFoundError(missing)
    return fetch(source, missing)
