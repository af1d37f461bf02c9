"""Finds a model by its name."""

import re
import runpy
from os import PathLike
from pathlib import Path

from .denoiser import Denoiser
from .files import MANIFEST, read_model
from .pipeline_folder import read_pipeline

BUNDLED = Path(__file__).parent / "bundled"
DEFAULT_MODEL = "fashion-mnist"


def load(source: str | PathLike[str] = DEFAULT_MODEL) -> Denoiser:
    """Open a bundled model, a model or run folder, or a Hugging Face repository.

    The model is on the CPU, in eval mode. Only JSON and safetensors are read: no code runs.
    """
    folder = _locate(source)
    return (read_model if (folder / MANIFEST).exists() else read_pipeline)(folder).eval()


def load_or_build(source: str) -> Denoiser:
    """As `load`, and for commands also `file.py:factory`, a function that returns a Denoiser."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        return load(source)
    factory = runpy.run_path(file).get(name)
    if not callable(factory):
        raise ValueError(f"{file} has no function named {name!r}")
    if not isinstance(model := factory(), Denoiser):
        raise TypeError(f"{source} must return a dualkern.Denoiser; got {type(model).__name__}")
    return model


def _locate(source: str | PathLike[str]) -> Path:
    bundled = sorted(folder.name for folder in BUNDLED.iterdir() if folder.is_dir())
    # A bundled name comes first, since a data set's folder may well share it.
    if isinstance(source, str) and source in bundled:
        return BUNDLED / source
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    missing = f"{source} is not a folder or a bundled model ({', '.join(bundled)})"
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise FileNotFoundError(missing)

    from huggingface_hub import snapshot_download

    wanted = ["*.json", "diffusion_pytorch_model.safetensors", "unet/*model.safetensors"]
    try:
        return Path(snapshot_download(source, allow_patterns=wanted))
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise FileNotFoundError(f"{missing}, and downloading it failed: {cause}") from error
