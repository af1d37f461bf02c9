import math
import os
from dataclasses import asdict, dataclass
from typing import Any

from ..ops.checks import check_prediction
from ..schedule import check_count
from .objective import WEIGHTINGS

PRECISIONS = ("float32", "bfloat16", "float16")
OBJECTIVES = ("simple", "hybrid", "vlb")
SCHEDULES = ("linear", "cosine", "learned")
BY_PRESET: Any = None

_PAPER = {  # Ho et al.'s, which Benny and Wolf follow
    **{"steps": 800_000, "batch_size": 128, "learning_rate": 2e-4, "warmup": 5000},
    **{"ema_decay": 0.9999, "flips": True, "conditional": False, "save_every": 5000},
}
_OTHER = _PAPER | {"steps": 10_000, "batch_size": 64, "warmup": 100}
_OTHER |= {"ema_decay": 0.999, "flips": False, "save_every": 500}
PRESET_DEFAULTS: dict[str, dict[str, Any]] = {
    "tiny": _OTHER | {"learning_rate": 2e-3},
    "cifar10": _PAPER,
    "faces64": _PAPER,
    "imagenet128": _PAPER | {"batch_size": 256, "learning_rate": 1e-4, "conditional": True},
}

# These may change when a run is continued.
_FREE = {"steps", "accumulate", "compile", "workers"}
_FREE |= {"log_every", "save_every", "sample_every", "tensorboard"}


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. docs/training.md explains each."""

    preset: str = BY_PRESET  # or a diffusers config; "tiny" unless there is an `init`
    prediction: str = "dual"
    learn_variance: bool = False
    schedule: str | None = None  # None: linear, or that of `init`
    size: int | None = None
    dropout: float | None = None  # None keeps the network's own
    init: str | None = None
    freeze_encoder: bool = False
    conditional: bool = BY_PRESET
    label_dropout: float = 0.1
    flips: bool = BY_PRESET

    steps: int = BY_PRESET
    batch_size: int = BY_PRESET  # of a whole step, over all ranks
    learning_rate: float = BY_PRESET
    warmup: int = BY_PRESET
    gradient_clip: float = 1.0
    ema_decay: float = BY_PRESET
    objective: str | None = None  # None: simple, unless a variance or a schedule is learned
    bound_weight: float = 0.001
    weighting: str = "balanced"
    precision: str = "float32"
    seed: int = 0

    accumulate: int | None = None  # None: one pass on a GPU, and what suits the caches on a CPU
    compile: bool = False
    workers: int | None = None
    log_every: int = 50
    save_every: int = BY_PRESET
    sample_every: int = 1000
    tensorboard: bool = False

    def __post_init__(self) -> None:
        preset = self.preset or (None if self.init else "tiny")
        vars(self).update(preset=preset and os.fspath(preset))
        vars(self).update(init=self.init and os.fspath(self.init))
        for name, default in PRESET_DEFAULTS.get(self.preset, _OTHER).items():
            if getattr(self, name) is BY_PRESET:
                vars(self)[name] = default
        if self.objective is None:
            usual = "hybrid" if self.learn_variance else "simple"
            vars(self).update(objective="vlb" if self.schedule == "learned" else usual)
        self._check()
        self._check_objective()

    def binding(self) -> dict[str, Any]:
        """The settings that a run keeps from its first step to its last."""
        return {name: x for name, x in asdict(self).items() if name not in _FREE}

    def _check(self) -> None:
        check_prediction(self.prediction)
        for name in ("steps", "batch_size", "log_every", "save_every"):
            check_count(getattr(self, name), name)
        for name in ("warmup", "seed", "sample_every"):
            check_count(getattr(self, name), name, least=0)
        for name, least, most in (("size", 1, 1024), ("accumulate", 1, 4096), ("workers", 0, 256)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, least, most)
        for name in ("learning_rate", "gradient_clip", "bound_weight"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be above 0; got {value}")
        for name in ("ema_decay", "dropout", "label_dropout"):
            if not 0 <= (value := getattr(self, name) or 0) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1; got {value}")
        listed = {"weighting": WEIGHTINGS, "precision": PRECISIONS, "objective": OBJECTIVES}
        for name, choices in (listed | ({"schedule": SCHEDULES} if self.schedule else {})).items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        if self.freeze_encoder and not self.init:
            raise ValueError("freeze_encoder needs init, a model whose encoder is trained")
        if self.init and self.preset not in (None, *PRESET_DEFAULTS):
            raise ValueError(
                f"with init, which brings its own network, preset must be left out or be one of "
                f"{', '.join(PRESET_DEFAULTS)}; got {self.preset!r}"
            )

    def _check_objective(self) -> None:
        if self.learn_variance and self.objective == "simple":
            raise ValueError("only the bound trains a variance, so objective must be hybrid or vlb")
        if self.schedule == "learned" and self.objective != "vlb":
            raise ValueError("only the whole bound trains a schedule, so objective must be vlb")
        if self.init and self.schedule not in (None, "learned"):
            raise ValueError("init brings its own schedule, so leave schedule out or learn it")
        if self.objective != "hybrid" and self.bound_weight != Recipe.bound_weight:
            raise ValueError(
                "bound_weight is part of the hybrid objective; choose that, or omit it"
            )
        if self.objective == "vlb" and self.weighting != Recipe.weighting:
            raise ValueError(
                "the bound weighs timesteps by itself, so leave weighting out with vlb"
            )
