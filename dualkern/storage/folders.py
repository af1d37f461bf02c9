"""Folders that fill wholly or not at all.

The folder itself is never renamed, since it may be a mount or the working folder. Its entries are
drafted inside it and moved up, and a list of their names lets the next writer undo half of that.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .files import DRAFT_PREFIX, LOCK, write_json

_FILLING = ".dualkern-filling"
_DRAFT, _NAMES = f"{_FILLING}/draft", f"{_FILLING}/names.json"


@contextmanager
def filled(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose entries move into `folder` if all goes well. Hold its lock."""
    draft = folder / _DRAFT
    try:
        draft.mkdir(parents=True)
        yield draft
        names = sorted(entry.name for entry in draft.iterdir())
        for name in names:
            require_unused(folder / name, "another program has just written it")
        write_json(folder / _NAMES, names)
        for name in names:
            (draft / name).rename(folder / name)
    finally:
        clear_filling(folder)


def half_filled(folder: Path) -> list[Path]:
    """The entries that have arrived, if others have yet to."""
    if not (folder / _NAMES).exists():
        return []
    names = json.loads((folder / _NAMES).read_bytes())
    arrived = [folder / name for name in names if not (folder / _DRAFT / name).exists()]
    return arrived if len(arrived) < len(names) else []


def clear_filling(folder: Path) -> None:
    """Undoes a filling that was cut short. Each step is safe to be killed in."""
    arrived = half_filled(folder)
    for entry in folder.iterdir():
        if entry in arrived:
            entry.rename(folder / _DRAFT / entry.name)
    (folder / _NAMES).unlink(missing_ok=True)
    shutil.rmtree(folder / _FILLING, ignore_errors=True)


def is_unused(path: Path) -> bool:
    """A folder counts as unused if it is empty, but for what a killed job leaves behind."""
    if not path.is_dir():
        return not path.exists()
    hidden, arrived = (DRAFT_PREFIX, LOCK, _FILLING), half_filled(path)
    return all(entry.name.startswith(hidden) or entry in arrived for entry in path.iterdir())


def require_unused(path: Path, remedy: str) -> None:
    if not is_unused(path):
        raise FileExistsError(f"{path} already exists; {remedy}")
