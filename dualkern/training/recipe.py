import math
from dataclasses import dataclass

from ..ops.checks import check_prediction
from ..schedule import check_count
from .objective import WEIGHTINGS


@dataclass(frozen=True)
class Recipe:
    """The settings of a run."""

    preset: str = "tiny"
    prediction: str = "dual"
    size: int | None = None  # None keeps the data's own
    steps: int = 10_000
    batch_size: int = 64
    learning_rate: float = 2e-3
    warmup: int = 100
    gradient_clip: float = 1.0
    ema_decay: float = 0.999
    weighting: str = "uniform"  # the paper's B² leaves the gate little gradient at high t
    seed: int = 0

    def __post_init__(self) -> None:
        check_prediction(self.prediction)
        check_count(self.steps, "steps")
        check_count(self.batch_size, "batch_size")
        check_count(self.warmup, "warmup", least=0)
        check_count(self.seed, "seed", least=0)
        if self.size is not None:
            check_count(self.size, "size", most=1024)
        for name in ("learning_rate", "gradient_clip"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0; got {getattr(self, name)}")
        if not 0 <= self.ema_decay < 1:
            raise ValueError(f"ema_decay must be at least 0 and below 1; got {self.ema_decay}")
        if self.weighting not in WEIGHTINGS:
            choices = " or ".join(WEIGHTINGS)
            raise ValueError(f"weighting must be {choices}; got {self.weighting!r}")
