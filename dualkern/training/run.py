"""A run's folder: its checkpoint, its averaged model, its log and its sample grids."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch.nn.utils import get_total_norm

from ..data.output import to_arrays, write_grid
from ..models import save
from ..models.files import MANIFEST
from ..sampling import Sampler
from ..storage import locked, read_json, require_same, require_unused, staged_files
from ..storage.tensors import read_into, read_record, write_tensors
from .recipe import Recipe
from .trainer import Trainer

FORMAT_VERSION = 1
CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
SAVE_SECONDS = 15 * 60
GRID_IMAGES, GRID_STEPS = 16, 20


def check_run(folder: Path, recipe: Recipe, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The record of the checkpoint to continue from, or None where a run can begin."""
    if recipe.tensorboard and not find_spec("tensorboard"):
        raise ValueError("TensorBoard is not installed; pip install 'dualkern[tensorboard]'")
    if not (folder / CHECKPOINT).exists():
        require_unused(folder, f"it has no {CHECKPOINT} to continue, so choose another folder")
        return None
    record = read_record(folder / CHECKPOINT, FORMAT_VERSION)
    if not record["step"]:  # nothing to lose: say, a batch was too large for the memory
        return None
    recorded = Recipe().binding() | record["settings"]  # what it does not name was at its default
    require_same(folder, recorded, settings, "repeat those, or choose another folder")
    return record


class Run:
    """Every rank restores from the folder. Only the one that holds `writing` changes it."""

    def __init__(self, folder: Path, trainer: Trainer, settings: dict[str, Any]) -> None:
        self.folder, self.trainer, self.settings = folder, trainer, settings
        self.saved_step, self._saved_at = 0, time.monotonic()
        self._logged_bytes = 0
        self._board: Any = None

    def restore(self) -> None:
        if record := check_run(self.folder, self.trainer.recipe, self.settings):
            read_into(self.folder / CHECKPOINT, self.trainer.state())
            self.trainer.step = self.saved_step = record["step"]
            self._logged_bytes = record["logged_bytes"]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Restores the run under its lock, and saves it on the way out, whatever the reason."""
        trainer = self.trainer
        with locked(self.folder), ExitStack() as stack:
            self.restore()
            if not trainer.step:
                self.save()
            elif self._exported_step() != trainer.step:  # killed between the two halves of a save
                self._export()
            if trainer.step < trainer.recipe.steps:
                self._rewind_log(stack)
            try:
                yield
            finally:
                self.save_if_sound()

    def save_if_sound(self) -> None:
        trainer = self.trainer
        if trainer.step != self.saved_step and not (trainer.updating or trainer.has_diverged()):
            self.save()

    def save_is_due(self) -> bool:
        trainer = self.trainer
        every = trainer.recipe.save_every
        late = time.monotonic() - self._saved_at > SAVE_SECONDS
        due = late or trainer.step // every > self.saved_step // every
        # A skipped step may be the first of a divergence, so the save waits for a good one.
        return due and not trainer.optimizer.skipped_in_a_row

    def save(self) -> None:
        trainer = self.trainer
        if not get_total_norm(trainer.objective.parameters()).isfinite():
            raise self.divergence()
        record = {"format_version": FORMAT_VERSION, "step": trainer.step}
        record |= {"logged_bytes": self._logged_bytes}
        write_tensors(
            self.folder / CHECKPOINT, trainer.state(), {**record, "settings": self.settings}
        )
        self.saved_step, self._saved_at = trainer.step, time.monotonic()
        self._export()

    def divergence(self) -> FloatingPointError:
        return FloatingPointError(
            f"training is no longer finite at step {self.trainer.step}, and {self.folder} keeps "
            f"step {self.saved_step}; try a lower learning rate"
        )

    def log(self, line: dict[str, float]) -> None:
        with (self.folder / METRICS).open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            # The last line of a run may cover part of an interval; a longer run writes it anew.
            if line["step"] % self.trainer.recipe.log_every == 0:
                self._logged_bytes = file.tell()
        for name in line.keys() - {"step"} if self._board else ():
            self._board.add_scalar(name, line[name], line["step"])

    def draw_grid(self) -> None:
        trainer = self.trainer
        model = trainer.ema.module.trained_model()
        sampler = Sampler(model, min(GRID_STEPS, len(model.schedule)), compile=False, graph=False)
        samples = to_arrays(sampler.sample(GRID_IMAGES).nan_to_num())
        write_grid(samples, self.folder / "samples" / f"{trainer.step:07}.png")
        if self._board:
            self._board.add_images("samples", samples, trainer.step, dataformats="NHWC")

    def _export(self) -> None:
        trainer = self.trainer
        record = {"step": trainer.step, **asdict(trainer.recipe), "data": self.settings["data"]}
        with staged_files(self.folder) as draft:
            save(trainer.ema.module.trained_model(), draft, training=record)

    def _exported_step(self) -> int | None:
        path = self.folder / MANIFEST
        return (read_json(path).get("training") or {}).get("step") if path.exists() else None

    def _rewind_log(self, stack: ExitStack) -> None:
        """Drops lines from after the checkpoint, whose steps are about to be taken again."""
        with (self.folder / METRICS).open("ab") as file:
            self._logged_bytes = file.truncate(min(self._logged_bytes, file.tell()))
        if self.trainer.recipe.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(self.folder / "tensorboard", purge_step=self.trainer.step + 1)
            self._board = stack.enter_context(writer)
