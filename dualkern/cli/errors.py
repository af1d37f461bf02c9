"""Mistakes are found before any work starts, and told in one line."""

__lazy_modules__ = ["dualkern.storage"]

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from ..storage import reserved_file

_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|size calculation overflowed")
_KERNEL_COUNTERS = "/proc/vmstat"
_WATCHER = """
trap '' INT
before=$(grep -s oom_kill "$1")
read -r finished || [ "$(grep -s oom_kill "$1")" = "$before" ] || echo "dualkern: $2" >&2
"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`\n")


@contextmanager
def reserved_outputs(options: argparse.Namespace) -> Iterator[None]:
    """So that an hour's work does not end in a file that cannot be written, or is another job's."""
    files = {}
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
        if name != "out":  # which the function that writes it reserves
            files[path.resolve()] = Path(given).expanduser()
    with ExitStack() as stack:
        for path in files.values():
            stack.enter_context(reserved_file(path, getattr(options, "overwrite", False)))
        yield


@contextmanager
def last_words(options: argparse.Namespace) -> Iterator[None]:
    """Linux kills a process that overfills the memory, so a shell stays behind to say so."""
    command = ["/bin/sh", "-c", _WATCHER, "dualkern", _KERNEL_COUNTERS, _too_little_memory(options)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"\n")


def report(error: Exception, options: argparse.Namespace) -> None:
    if os.environ.get("DUALKERN_TRACEBACK"):
        raise error
    print(f"dualkern: {_describe(error, options)}", file=sys.stderr)


def _describe(error: Exception, options: argparse.Namespace) -> str:
    # A line that ends in a colon only announces the cause, as diffusers' failed imports do.
    text = re.sub(r":\n\s*", ": ", str(error).strip()).partition("\n")[0]
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return _too_little_memory(options)
    if isinstance(error, OSError) and error.filename is not None:
        remedy = "check the name" if isinstance(error, FileNotFoundError) else "fix that and retry"
        return f"{error.filename}: {error.strerror}; {remedy}"
    if isinstance(error, ValueError | TypeError | OSError | RuntimeError | FloatingPointError):
        return text
    return f"{type(error).__name__}: {text}; set DUALKERN_TRACEBACK=1 to see where"


def _too_little_memory(options: argparse.Namespace) -> str:
    sizes = [n for n in ("batch_size", "num", "size", "shape") if getattr(options, n, None)]
    flags = " or ".join("--" + name.replace("_", "-") for name in sizes)
    return f"there is not enough memory; {f'lower {flags}' if flags else 'free some'}"
