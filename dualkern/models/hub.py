"""A Hugging Face repository as a folder in the cache that diffusers also uses."""

__lazy_modules__ = ["huggingface_hub"]

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, logging, model_info, snapshot_download

from ..storage import read_json
from .files import ADAPTER, BASE_COPY
from .quiet import errors_only
from .tables import TABLES
from .weights import SUFFIX, choose_weights


def fetch(name: str, missing: str) -> Path:
    """Downloads what `load` reads. `missing` says where else the name was looked for."""
    with errors_only(logging):
        try:
            listed = [file.rfilename for file in model_info(name).siblings or ()]
        except Exception as error:  # the client passes on the errors of its HTTP library
            if folder := _cached(name):
                return folder
            failure = f"{missing}, and downloading it failed: {_cause(error)}"
            raise FileNotFoundError(failure) from error
        with _downloading(name):
            folder = Path(snapshot_download(name, allow_patterns="*.json"))
        for path in _tensor_files(folder, [folder / file for file in listed]):
            with _downloading(name):
                hf_hub_download(name, path.relative_to(folder).as_posix(), revision=folder.name)
    return folder


def _cached(name: str) -> Path | None:
    """Whatever weights an earlier download left, be it ours or diffusers'."""
    with suppress(FileNotFoundError):
        folder = Path(snapshot_download(name, local_files_only=True, ignore_patterns="*"))
        if any(folder.rglob(f"*{SUFFIX}")):
            return folder
    return None


def _tensor_files(folder: Path, listed: list[Path]) -> Iterator[Path]:
    """Adapters, and one variant of the U-Net. A network that will be refused is not downloaded."""
    for path in listed:
        if path.name == ADAPTER or (path.parent.name == TABLES and path.suffix == SUFFIX):
            yield path
    for place in (folder / "unet", folder / BASE_COPY / "unet", folder):
        if (config := place / "config.json") in listed:
            if read_json(config).get("_class_name") == "UNet2DModel":
                _, names = choose_weights(path.name for path in listed if path.parent == place)
                yield from (place / name for name in names)
            return


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise OSError(f"downloading {name} failed ({_cause(error)}); try again") from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
