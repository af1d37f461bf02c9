"""Tensors and a JSON record in one safetensors file, so that they always agree."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .files import check_version, staged


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with staged(path) as draft:
        draft.touch()
        usual = draft.stat().st_mode  # save_file makes files that only their owner can read
        try:
            save_file(dense, draft, {"record": json.dumps(record)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        draft.chmod(usual)


def read_record(path: Path, version: int) -> dict[str, Any]:
    with _opened(path) as file:
        return check_version(path, json.loads((file.metadata() or {}).get("record", "{}")), version)


def read_into(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill each tensor, in place, with the file's of the same name."""
    with _opened(path) as file:
        for name, tensor in tensors.items():
            stored = file.get_tensor(name)
            if stored.shape != tensor.shape:
                raise ValueError(f"{name} in {path} has shape {stored.shape}, not {tensor.shape}")
            tensor.detach().copy_(stored)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); restore it from a copy") from error
