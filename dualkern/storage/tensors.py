"""Tensors and a JSON record in one safetensors file, so that they always agree."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .files import check_version, staged


def tensors_digest(tensors: Iterable[Tensor], context: Any = None) -> str:
    digest = hashlib.sha256(repr(context).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    write_safetensors(path, tensors, {"record": json.dumps(record)})


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with staged(path) as draft:
        draft.touch()
        usual = draft.stat().st_mode  # save_file makes files that only their owner can read
        try:
            save_file(dense, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        draft.chmod(usual)


def read_record(path: Path, version: int) -> dict[str, Any]:
    with _opened(path) as file:
        return check_version(path, json.loads((file.metadata() or {}).get("record", "{}")), version)


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _opened(path) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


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
