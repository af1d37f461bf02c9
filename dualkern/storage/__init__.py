"""Files that appear whole or not at all, and folders that one job owns."""

from .files import (
    blamed_on,
    read_json,
    read_versioned,
    require_unused,
    staged,
    staged_files,
    write_json,
)
from .jobs import locked, require_same

__all__ = [
    "blamed_on",
    "locked",
    "read_json",
    "read_versioned",
    "require_same",
    "require_unused",
    "staged",
    "staged_files",
    "write_json",
]
