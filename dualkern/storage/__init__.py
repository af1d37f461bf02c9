"""Files that appear whole or not at all, and folders that one job owns."""

from .files import blamed_on, read_json, read_versioned, staged, staged_files, write_json
from .folders import half_filled, is_unused, require_unused
from .jobs import NameTakenError, locked, new_folder, require_same, reserved_file

__all__ = [
    "NameTakenError",
    "blamed_on",
    "half_filled",
    "is_unused",
    "locked",
    "new_folder",
    "read_json",
    "read_versioned",
    "require_same",
    "require_unused",
    "reserved_file",
    "staged",
    "staged_files",
    "write_json",
]
