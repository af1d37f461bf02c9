"""What lets a job be continued: one writer, and the same settings."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .files import DRAFT_PREFIX, LOCK
from .folders import clear_filling, filled, require_unused


class NameTakenError(FileExistsError):
    """The file exists, or another job is about to write it."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The lock ends with the process, however that ends."""
    with _holding(folder / LOCK, BlockingIOError(f"another process is writing to {folder}")):
        clear_filling(folder)
        for draft in list(folder.rglob(f"{DRAFT_PREFIX}*")):
            shutil.rmtree(draft)
        yield


@contextmanager
def new_folder(folder: Path, remedy: str = "choose another folder") -> Iterator[Path]:
    """Reserve an unused folder, and yield a place to write what it will hold."""
    require_unused(folder, remedy)  # before the lock, which would touch somebody else's folder
    with locked(folder):
        require_unused(folder, remedy)
        with filled(folder) as draft:
            yield draft


@contextmanager
def reserved_file(path: Path, overwrite: bool) -> Iterator[None]:
    """Be the only writer of a file that is yet to be written."""
    real = path.resolve()
    # The file's own name may be as long as a name can be.
    lock = real.parent / f"{LOCK}-{hashlib.sha256(os.fsencode(real.name)).hexdigest()[:16]}"
    with _holding(lock, NameTakenError(f"another process is writing {path}; choose another name")):
        if path.exists() and not (overwrite and path.is_file()):
            raise NameTakenError(f"{path} already exists; choose another name, or pass --overwrite")
        yield


@contextmanager
def _holding(lock: Path, refusal: OSError) -> Iterator[None]:
    """Leaves neither the lock's file behind, nor empty folders that were made for it."""
    with ExitStack() as stack:
        for folder in reversed(lock.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
        try:
            stack.enter_context(FileLock(lock, thread_local=False).acquire(timeout=0))
        except Timeout:
            raise refusal from None
        stack.callback(lock.unlink, missing_ok=True)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def require_same(
    path: Path, recorded: Mapping[str, Any], wanted: Mapping[str, Any], remedy: str
) -> None:
    conflicts = [
        f"{name} {recorded.get(name)!r}, not {value!r}"
        for name, value in json.loads(json.dumps(wanted)).items()
        if recorded.get(name) != value
    ]
    if conflicts:
        raise ValueError(f"{path} was made with {'; '.join(conflicts)}: {remedy}")
