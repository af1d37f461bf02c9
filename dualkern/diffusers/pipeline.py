"""The fast sampler behind a diffusers pipeline's interface."""

from os import PathLike
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor

from ..models import Denoiser, load, save
from ..sampling import Sampler
from ..sampling.guidance import LABELS, class_labels
from ..schedule import check_count

Labels = str | int | list[str | int] | torch.Tensor


class DualPipeline(DiffusionPipeline):
    """Made from a Denoiser, or by `from_pretrained`. Its network is `pipe.unet`."""

    def __init__(self, model: Denoiser) -> None:
        super().__init__()
        if not isinstance(model, Denoiser) or model.shape is None:
            raise TypeError("model must be a dualkern.Denoiser that has a shape")
        self.register_modules(model=model)
        self._sampler: tuple[Any, Any] = None, None

    @property
    def unet(self) -> Any:
        return self.model.net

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
        save(self.model, save_directory)

    def to(self, *arguments: Any, **keywords: Any) -> Self:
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
        options |= {"steps": num_inference_steps, "eta": eta}
        # Kept, since on CUDA it holds the CUDA graph.
        settings = id(self.model), _comparable(options)
        if settings != self._sampler[0]:
            self._sampler = settings, Sampler(self.model, **options)

        x_T = randn_tensor((batch_size, *self.model.shape), generator, self.device)
        cond = {} if class_labels is None else {LABELS: self._indices(class_labels, batch_size)}
        images = self._sampler[1](x_T, cond, None, guidance_scale, generator)
        images = (images / 2 + 0.5).clamp(0, 1)
        if output_type != "pt":
            images = images.movedim(1, -1).cpu().numpy()
        if output_type == "pil":
            images = self.numpy_to_pil(images)
        return ImagePipelineOutput(images) if return_dict else (images,)

    def _indices(self, labels: Labels, count: int) -> torch.Tensor:
        given = labels.tolist() if isinstance(labels, torch.Tensor) else labels
        each = given if isinstance(given, list | tuple) else [given] * count
        if len(each) != count:
            raise ValueError(f"class_labels must be one label, or {count}; got {len(each)}")
        return torch.cat([class_labels(self.model, 1, label) for label in each])


def _comparable(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: torch.as_tensor(value).tolist() if isinstance(value, torch.Tensor | list) else value
        for name, value in options.items()
    }
