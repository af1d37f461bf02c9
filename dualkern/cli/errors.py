"""Mistakes are found before any work starts, and told in one line."""

import argparse
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|size calculation overflowed")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`\n")


def check_outputs(options: argparse.Namespace) -> None:
    """So that an hour's work does not end in a file that cannot be written."""
    for name in ("out", "json", "plot"):
        if (given := getattr(options, name, None)) is None:
            continue
        path = Path(given).expanduser().absolute()
        folder = next(p for p in (path, *path.parents) if p.is_dir() or (p != path and p.exists()))
        try:
            TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OSError(
                f"cannot write in {folder} ({error.strerror}); choose another --{name}"
            ) from error


def report(error: Exception, options: argparse.Namespace) -> None:
    if os.environ.get("DUALKERN_TRACEBACK"):
        raise error
    print(f"dualkern: {_describe(error, options)}", file=sys.stderr)


def _describe(error: Exception, options: argparse.Namespace) -> str:
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        sizes = [n for n in ("batch_size", "num", "size", "shape") if getattr(options, n, None)]
        flags = " or ".join("--" + name.replace("_", "-") for name in sizes)
        return f"there is not enough memory; {f'lower {flags}' if flags else 'free some'}"
    if isinstance(error, OSError) and error.filename is not None:
        remedy = "check the name" if isinstance(error, FileNotFoundError) else "fix that and retry"
        return f"{error.filename}: {error.strerror}; {remedy}"
    if isinstance(error, ValueError | TypeError | OSError | RuntimeError | FloatingPointError):
        return text
    return f"{type(error).__name__}: {text}; set DUALKERN_TRACEBACK=1 to see where"
