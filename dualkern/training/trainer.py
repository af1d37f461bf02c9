"""All that a step changes, and the step."""

import torch
from torch import Tensor

from ..ranks import ALONE, Ranks
from .batches import Batch
from .ema import Ema
from .gradients import Gradients
from .objective import Trainable
from .optimizer import Optimizer
from .recipe import Recipe
from .seeds import Stream, seed_of


class Trainer:
    """A step is `differentiate`, which may be abandoned at any point, and then `update`."""

    def __init__(self, objective: Trainable, recipe: Recipe, ranks: Ranks = ALONE) -> None:
        self.objective, self.recipe, self._ranks = objective.train(), recipe, ranks
        self.ema = Ema(objective, recipe.ema_decay)
        self.optimizer = Optimizer(objective, recipe.gradient_clip, recipe.precision == "float16")
        self._gradients = Gradients(objective, recipe, self.optimizer.loss_scale, ranks)
        self.step = 0
        self.updating = False  # stays true after an update that broke off half-way
        self._names = (*objective.terms._fields, "gradient_norm")
        # Since the last line of the log: a sum for each name, the steps taken, the steps skipped.
        self.sums = self.optimizer.loss_scale.new_zeros(len(self._names) + 2)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that, with `step`, make a checkpoint."""
        parts = {
            "weights": self.objective.state_dict(),
            "average": self.ema.module.state_dict(),
            "optimizer": self.optimizer.state(),
            "log": {"sums": self.sums},
        }
        return {f"{part}.{name}": x for part, held in parts.items() for name, x in held.items()}

    @property
    def learning_rate(self) -> float:
        return self.recipe.learning_rate * min(1.0, self.step / max(self.recipe.warmup, 1))

    def differentiate(self, batch: Batch) -> Tensor:
        index = self.step * self._ranks.size + self._ranks.rank
        return self._gradients(batch, seed_of(self.recipe.seed, Stream.DROPOUT, index))

    def update(self, terms: Tensor) -> None:
        self.updating = True
        self.step += 1
        norm = self.optimizer.step(self.learning_rate)
        self.objective.finish_step()
        self.ema.update(self.step - 1)
        taken = norm.isfinite()
        self.sums[:-2] += torch.where(taken, torch.cat([terms, norm[None]]), 0)
        self.sums[-2:] += torch.stack([taken, ~taken])
        self.updating = False

    def has_diverged(self) -> bool:
        """Waits for the device."""
        return int(self.optimizer.skipped_in_a_row) >= self.optimizer.patience

    def metrics(self) -> dict[str, float]:
        """Means since the last line of the log. Waits for the device."""
        *sums, taken, skipped = self.sums.tolist()
        means = {name: x / taken for name, x in zip(self._names, sums, strict=True) if taken}
        skipped = int(skipped)
        return {"step": self.step, **means, "learning_rate": self.learning_rate, "skipped": skipped}
