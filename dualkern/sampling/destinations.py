"""Where a job's samples go, and what an interrupted job finds there."""

import json
import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..data.output import GRID_SUFFIXES, check_grid, is_picture, to_picture, write_grid, write_npz
from ..storage import (
    locked,
    read_versioned,
    require_same,
    require_unused,
    reserved_file,
    staged,
    write_json,
)

FORMAT_VERSION = 1
RECORD = "dualkern-samples.json"


class Destination(ABC):
    """Rank 0 claims it and finishes it; in between, each rank writes its own batches."""

    def __init__(self, path: Path, settings: dict[str, Any], overwrite: bool) -> None:
        self.path, self.settings, self.overwrite = path, settings, overwrite
        self.record = {"format_version": FORMAT_VERSION, **settings}
        num, size = settings["num"], settings["batch_size"]
        self.batches = [range(start, min(start + size, num)) for start in range(0, num, size)]
        self.held: dict[int, np.ndarray] = {}  # batches that wait in memory, by their first index

    @abstractmethod
    def claimed(self) -> AbstractContextManager[list[range]]:
        """Gives the batches that are still to be drawn."""

    @abstractmethod
    def write(self, batch: range, samples: np.ndarray) -> None: ...

    @abstractmethod
    def finish(self, labels: np.ndarray | None) -> None: ...

    @contextmanager
    def _working_in(self, folder: Path, restart: bool = False) -> Iterator[None]:
        if not (folder / RECORD).is_file():
            require_unused(folder, "choose a new or empty folder")
        with locked(folder):
            if (folder / RECORD).exists():
                recorded = read_versioned(folder / RECORD, FORMAT_VERSION)
                if restart and recorded != json.loads(json.dumps(self.record)):
                    for part in folder.glob("*.npy"):
                        part.unlink()
                else:
                    remedy = "repeat those settings to continue it, or choose another name"
                    require_same(folder, recorded, self.settings, remedy)
            write_json(folder / RECORD, self.record)
            yield


class Grid(Destination):
    """One picture. It is small, so it is neither streamed nor continued."""

    @contextmanager
    def claimed(self) -> Iterator[list[range]]:
        with reserved_file(self.path, self.overwrite):
            yield self.batches

    def write(self, batch: range, samples: np.ndarray) -> None:
        self.held[batch.start] = samples

    def finish(self, labels: np.ndarray | None) -> None:
        write_grid(np.concatenate([self.held[batch.start] for batch in self.batches]), self.path)


class Folder(Destination):
    """A picture for each sample."""

    @contextmanager
    def claimed(self) -> Iterator[list[range]]:
        with self._working_in(self.path):
            yield [batch for batch in self.batches if not all(map(self._has, batch))]

    def write(self, batch: range, samples: np.ndarray) -> None:
        for index, sample in zip(batch, samples, strict=True):
            if not self._has(index):
                with staged(self._file(index), durable=False) as draft:
                    to_picture(sample).save(draft)

    def finish(self, labels: np.ndarray | None) -> None:
        if not all(map(self._has, range(self.settings["num"]))):
            raise FileNotFoundError(f"{self.path} lacks pictures: every rank must see this folder")

    def _file(self, index: int) -> Path:
        return self.path / f"{index:06d}.png"

    def _has(self, index: int) -> bool:
        # Waiting for the disk after each picture is slow, so a power cut may leave empty ones.
        return self._file(index).is_file() and self._file(index).stat().st_size > 0


class Archive(Destination):
    """One .npz file. Its batches collect in a folder beside it, and are joined at the end."""

    @property
    def parts(self) -> Path:
        return self.path.with_name(self.path.name + ".parts")

    @property
    def sidecar(self) -> Path:
        return self.path.with_name(self.path.name + ".json")

    @contextmanager
    def claimed(self) -> Iterator[list[range]]:
        def is_finished() -> bool:
            self.joined = not self.overwrite and self._was_joined()
            return self.joined and not self.parts.exists()

        if is_finished():  # which needs no lock, so the folder may be read-only
            yield []
            return
        # The lock among the parts ends when they are removed, and this one outlasts them.
        with reserved_file(self.path, overwrite=True), ExitStack() as stack:
            if not is_finished():
                stack.enter_context(self._working_in(self.parts, restart=self.overwrite))
            yield [b for b in self.batches if not (self.joined or self._part(b).exists())]

    def write(self, batch: range, samples: np.ndarray) -> None:
        with staged(self._part(batch)) as draft:
            np.save(draft, samples)

    def finish(self, labels: np.ndarray | None) -> None:
        if not self.joined:
            batches = (np.load(self._part(batch)) for batch in self.batches)
            with staged(self.parts / "whole.npz") as draft:
                write_npz(batches, self.settings["num"], labels, json.dumps(self.record), draft)
            shutil.move(self.parts / "whole.npz", self.path.resolve())
        if self.parts.exists():
            write_json(self.sidecar, self.record)
            for part in self.parts.glob("*.npy"):  # before the record that explains them
                part.unlink()
            shutil.rmtree(self.parts, ignore_errors=True)  # NFS keeps the open lock file

    def _part(self, batch: range) -> Path:
        return self.parts / f"{batch.start:06d}.npy"

    def _was_joined(self) -> bool:
        """The file's own comment says which job made it. Any other file there is refused."""
        remedy = "choose another name, or pass --overwrite"
        try:
            with zipfile.ZipFile(self.path) as archive:
                recorded = dict(json.loads(archive.comment))
        except (OSError, ValueError, TypeError, zipfile.BadZipFile):
            require_unused(self.path, remedy)
            if self.sidecar.exists() and b'"format_version"' not in self.sidecar.read_bytes():
                require_unused(self.sidecar, remedy)
            return False
        require_same(self.path, recorded, self.settings, remedy)
        return True


def destination_kind(path: Path, num: int, shape: tuple[int, ...]) -> type[Destination]:
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npz":
        return Archive
    if suffix and suffix not in GRID_SUFFIXES:
        raise ValueError(f"{path} must end in {', '.join(GRID_SUFFIXES)} or .npz, or be a folder")
    if not is_picture(shape):
        raise ValueError(f"samples of shape {shape} are not pictures; write them to a .npz file")
    if suffix:
        check_grid(num, shape)
    return Grid if suffix else Folder
