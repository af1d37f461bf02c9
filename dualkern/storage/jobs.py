"""What lets a job be continued: one writer, and the same settings."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .files import DRAFT_PREFIX, LOCK


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(f"another process is writing to {folder}") from None
    with held:
        for draft in list(folder.rglob(f"{DRAFT_PREFIX}*")):
            shutil.rmtree(draft)
        yield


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
