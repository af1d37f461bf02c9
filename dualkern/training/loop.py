import atexit
from collections.abc import Generator
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..data import Images
from ..models import Denoiser
from ..ranks import Ranks, join_ranks, own_device
from .batches import batches
from .interrupts import Interrupts
from .objective import Trainable
from .process import claim_threads
from .recipe import Recipe
from .run import Run, check_run
from .start import find_origin, new_model, open_images
from .trainer import Trainer
from .variational import objective_for


class Progress(NamedTuple):
    step: int
    loss: Any  # a named tuple of tensors on the device: reading one waits for it
    average: Trainable
    metrics: dict[str, float] | None  # the log's line, on the steps that have one

    @property
    def model(self) -> Denoiser:
        """The running average. With a learned schedule, reading it waits for the device."""
        return self.average.trained_model()


def train(
    data: Any,
    out: str | PathLike[str],
    recipe: Recipe | None = None,
    device: torch.device | str = "cpu",
) -> Generator[Progress, None, None]:
    """Begin or continue the run in `out`, yielding after each step. Under torchrun, on every rank.

    `data` is a folder of images, an IDX, .npy or .npz file, or a torch Dataset. The run is saved
    however the generator ends; Ctrl-C and SIGTERM then raise KeyboardInterrupt.
    """
    claim_threads()
    recipe, device = recipe or Recipe(), own_device(device)
    ranks = join_ranks(device)
    images, run = _prepare(data, Path(out).expanduser().absolute(), recipe, device, ranks)
    trainer = run.trainer

    with ExitStack() as stack:
        atexit.register(stack.close)  # for a generator that its caller never closes
        stack.callback(atexit.unregister, stack.close)
        interrupts = stack.enter_context(Interrupts(alone=ranks.size == 1))
        ranks.lead(lambda: stack.enter_context(run.writing()))
        ranks.gather(lambda: None if ranks.leads else run.restore())

        steps, timesteps = range(trainer.step, recipe.steps), len(trainer.objective.model.schedule)
        feed = batches(images, recipe, timesteps, steps, device, ranks)
        stack.callback(feed.close)
        for _ in steps:
            with interrupts.allowed():
                terms = trainer.differentiate(next(feed))
            trainer.update(terms)

            metrics = _log(run, ranks)
            if ranks.leads and (trainer.step == recipe.steps or run.save_is_due()):
                run.save()
            if ranks.leads and recipe.sample_every and trainer.step % recipe.sample_every == 0:
                with interrupts.allowed():
                    run.draw_grid()
            if ranks.highest(interrupts.received):
                ranks.lead(run.save_if_sound)  # torchrun kills the rest once one has left
                raise KeyboardInterrupt
            loss = trainer.objective.terms(*terms)
            with interrupts.allowed():
                yield Progress(trainer.step, loss, trainer.ema.module, metrics)


def _prepare(
    data: Any, folder: Path, recipe: Recipe, device: torch.device, ranks: Ranks
) -> tuple[Images, Run]:
    """Checks what is quick to check first, and writes nothing."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"training needs a cpu or cuda device; got {device}")
    if recipe.batch_size % ranks.size:
        raise ValueError(f"batch_size must be a multiple of the {ranks.size} processes sharing it")
    origin = find_origin(recipe)
    ranks.lead(lambda: check_run(folder, recipe, origin.settings))
    images = open_images(data, recipe, origin, ranks)
    model = new_model(recipe, origin, images.shape, images.classes)
    trainer = Trainer(objective_for(model, recipe).to(device), recipe, ranks)
    return images, Run(folder, trainer, origin.settings | {"data": images.description})


def _log(run: Run, ranks: Ranks) -> dict[str, float] | None:
    trainer, recipe = run.trainer, run.trainer.recipe
    regular = trainer.step % recipe.log_every == 0
    if not regular and trainer.step != recipe.steps:
        return None
    if trainer.has_diverged():
        raise run.divergence()
    metrics = trainer.metrics()
    ranks.lead(lambda: run.log(metrics))
    if regular:
        trainer.sums.zero_()
    return metrics
