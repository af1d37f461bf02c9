"""The fast sampler behind a diffusers pipeline's interface."""

from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor

from ..models import Denoiser, load, save
from ..sampling import Sampler
from ..sampling.guidance import LABELS, class_labels
from ..schedule import check_count
from .scheduler_loop import config_for, run_scheduler

Labels = str | int | list[str | int] | torch.Tensor


class OwnSolver(NamedTuple):
    """`pipe.scheduler` until one is assigned. Its `config` describes the model to a scheduler."""

    config: dict[str, Any]


class DualPipeline(DiffusionPipeline):
    """Made from a Denoiser, or by `from_pretrained`. Its network is `pipe.unet`.

    It runs `dualkern.Sampler`, unless a diffusers scheduler is assigned to `pipe.scheduler`.
    """

    def __init__(self, model: Denoiser) -> None:
        super().__init__()
        self.register_modules(model=_checked(model))
        self._assigned: SchedulerMixin | None = None
        self._kept: tuple[dict[str, Any], Sampler] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The last call's options, such as an `after_step`, need not be ones that pickle."""
        return vars(self) | {"_kept": None}

    @property
    def unet(self) -> Any:
        return self.model.net

    @unet.setter
    def unet(self, net: Any) -> None:
        self.model.net = net

    @property
    def scheduler(self) -> SchedulerMixin | OwnSolver:
        return OwnSolver(config_for(self.model)) if self._assigned is None else self._assigned

    @scheduler.setter
    def scheduler(self, scheduler: SchedulerMixin | OwnSolver | None) -> None:
        if not isinstance(scheduler, SchedulerMixin | OwnSolver | None):
            raise TypeError(
                f"scheduler must be a diffusers scheduler or None; got {scheduler!r:.60}"
            )
        self._assigned = None if isinstance(scheduler, OwnSolver) else scheduler

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        dtype: torch.dtype | None = None,
        torch_dtype: torch.dtype | None = None,
    ) -> Self:
        """Opens whatever `dualkern.load` does."""
        return cls(load(source).to(dtype=dtype or torch_dtype))

    def save_pretrained(self, save_directory: str | PathLike[str]) -> None:
        if self._assigned is not None:
            raise ValueError(
                "a saved model has no place for a scheduler; save that with its own "
                "save_pretrained, and set pipe.scheduler = None"
            )
        save(self.model, save_directory)

    def to(self, *arguments: Any, silence_dtype_warnings: bool = False, **keywords: Any) -> Self:
        """diffusers' offloading passes `silence_dtype_warnings`; there are none to silence."""
        self.model.to(*arguments, **keywords)
        return self

    @property
    def device(self) -> torch.device:
        weight = self.model.first_weight()
        return torch.get_default_device() if weight is None else weight.device

    @property
    def dtype(self) -> torch.dtype:
        weight = self.model.first_weight()
        return torch.float32 if weight is None else weight.dtype

    def __call__(
        self,
        batch_size: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        eta: float = 0.0,
        num_inference_steps: int = 10,
        *,
        output_type: str = "pil",
        return_dict: bool = True,
        class_labels: Labels | None = None,
        guidance_scale: float = 1.0,
        **options: Any,
    ) -> ImagePipelineOutput | tuple[Any]:
        """`class_labels` are names or indices, one or one an image. `options` go to Sampler."""
        check_count(batch_size, "batch_size")
        if output_type not in ("pil", "np", "pt"):
            raise ValueError(f"output_type must be pil, np or pt; got {output_type!r}")
        if "steps" in options:
            raise TypeError("the number of steps is given as num_inference_steps")
        # Read once, since another thread may assign to them.
        model, scheduler = _checked(self.model), self._assigned
        cond = {} if class_labels is None else {LABELS: _indices(model, class_labels, batch_size)}
        if isinstance(generator, list) and len(generator) != batch_size:
            raise ValueError(f"generator must list {batch_size} generators; got {len(generator)}")
        if scheduler is not None and options:
            raise ValueError(f"{', '.join(options)} cannot be used with an assigned scheduler")

        shape = batch_size, *(model.shape or ())
        images: Any
        if scheduler is None:
            sampler = self._sampler(model, options | {"steps": num_inference_steps, "eta": eta})
            x_T = randn_tensor(shape, generator, sampler.device)
            images = sampler(x_T, cond, None, guidance_scale, generator)
        else:
            x_T = randn_tensor(shape, generator, self.device)
            images = run_scheduler(
                scheduler, model, num_inference_steps, eta, x_T, cond, guidance_scale, generator
            )
        images = (images / 2 + 0.5).clamp(0, 1)
        if output_type != "pt":
            images = images.movedim(1, -1).cpu().numpy()
        if output_type == "pil":
            images = self.numpy_to_pil(images)
        return ImagePipelineOutput(images) if return_dict else (images,)

    def _sampler(self, model: Denoiser, options: dict[str, Any]) -> Sampler:
        """The last one is kept, since on CUDA it holds the CUDA graph."""
        settings, kept = _comparable(options), self._kept
        if kept is None or kept[0] != settings or kept[1].model is not model:
            kept = self._kept = settings, Sampler(model, **options)
        return kept[1]


def _checked(model: Denoiser) -> Denoiser:
    if not isinstance(model, Denoiser) or model.shape is None:
        raise TypeError("model must be a dualkern.Denoiser that has a shape")
    return model


def _indices(model: Denoiser, labels: Labels, count: int) -> torch.Tensor:
    given = labels.tolist() if isinstance(labels, torch.Tensor) else labels
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        raise ValueError(f"class_labels must be one label, or {count}; got {len(each)}")
    return torch.cat([class_labels(model, 1, label) for label in each])


def _comparable(options: dict[str, Any]) -> dict[str, Any]:
    """Copies of the lists, which their owner may go on to edit."""

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.tolist()
        return list(value) if isinstance(value, list) else value

    return {name: copied(value) for name, value in options.items()}
