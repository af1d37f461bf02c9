"""Files that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

DRAFT_PREFIX, LOCK = ".dualkern-draft-", ".dualkern-lock"


@contextmanager
def staged(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a place to write a file, and move it to `path` if all goes well.

    `durable` waits for the disk first, so that a power cut cannot leave an empty file either.
    """
    path = path.resolve()
    with _scratch_in(path.parent) as scratch:
        draft = scratch / path.name
        yield draft
        if durable:
            _flush(draft)
        draft.replace(path)


@contextmanager
def staged_files(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those in `folder` if all goes well.

    The deepest go first, so a manifest at the top never describes files that have not arrived.
    """
    with _scratch_in(folder) as scratch:
        yield scratch
        drafts = [path for path in scratch.rglob("*") if path.is_file()]
        for draft in sorted(drafts, key=lambda path: -len(path.parts)):
            path = folder / draft.relative_to(scratch)
            path.parent.mkdir(parents=True, exist_ok=True)
            _flush(draft)
            draft.replace(path)


def _flush(path: Path) -> None:
    with path.open("rb") as written:
        os.fsync(written.fileno())


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(mkdtemp(prefix=DRAFT_PREFIX, dir=folder))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    with staged(path) as draft:
        # Bytes of a file name that are not UTF-8 become JSON's own escapes.
        draft.write_text(text, "utf-8", "backslashreplace")


@contextmanager
def blamed_on(
    path: Path | str, remedy: str = "undo any edit to it, or fetch it again"
) -> Iterator[None]:
    """For code that builds from a file's contents, which a wrong value can break in any way."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        AttributeError,
        RuntimeError,
        AssertionError,
    ) as error:
        cause = " ".join(str(error).split("\n")[:2]).expandtabs(0).strip()
        raise ValueError(f"{path} cannot be used ({cause}); {remedy}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}); mend it or fetch it again"
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    return check_version(path, read_json(path), version)


def check_version(path: Path, content: dict[str, Any], version: int) -> dict[str, Any]:
    found = content.get("format_version")
    if not isinstance(found, int | float):
        raise ValueError(
            f"format_version in {path} must be a whole number such as {version}; "
            f"got {json.dumps(found)}"
        )
    if found != version:
        raise ValueError(
            f"{path} has format version {found!r}, and this dualkern reads {version}; "
            "upgrade dualkern"
        )
    return content
