"""The networks whose features scores are taken on."""

__lazy_modules__ = ["huggingface_hub.errors"]

import io
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from huggingface_hub.errors import HTTPError
from torch import Tensor, nn

from ..schedule import check_count
from ..storage.tensors import tensors_digest

FID_SIZE, DINOV2_SIZE = 299, 224
DINOV2 = "vit_small_patch14_dinov2.lvd142m"


class Extractor:
    """`name` is "inception", the network of published FIDs; "dinov2"; or "timm:" and a model.

    `weights` is a local file to use in place of the download. Other `size`s and `dtype`s than
    the network's own save time, and give scores that compare only with their like.
    """

    def __init__(
        self,
        name: str = "inception",
        weights: str | PathLike[str] | None = None,
        size: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        if name not in ("inception", "dinov2") and not name.startswith("timm:"):
            raise ValueError(f"extractor must be inception, dinov2 or timm:NAME; got {name!r}")
        if not find_spec(library := "torch_fidelity" if name == "inception" else "timm"):
            raise RuntimeError("this needs the eval extra: pip install 'dualkern[eval]'")
        if size is not None:
            check_count(size, "the extractor's size", most=1024)
        if name == "inception" and (size not in (None, FID_SIZE) or dtype is not torch.float32):
            raise ValueError(f"the FID Inception runs at {FID_SIZE} pixels in float32 only")
        state = None if weights is None else _read_weights(Path(weights))
        import_module(library)  # here, so that a broken installation is not blamed on the weights
        try:
            self._net = _fid_inception(state) if name == "inception" else _Timm(name, state, size)
        except (OSError, HTTPError) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(
                f"cannot download the weights of {name} ({cause}); "
                "give a local file as weights, or choose another extractor"
            ) from error
        except (RuntimeError, KeyError, AssertionError) as error:
            given = "" if weights is None else f" from {weights}"
            raise ValueError(f"cannot build {name}{given}: {str(error).splitlines()[0]}") from error
        side = self._net.size if isinstance(self._net, _Timm) else FID_SIZE
        self.record = {  # all that a score depends on
            "name": name,
            "weights": tensors_digest(self._net.state_dict().values()),
            "resize": f"{'TensorFlow bilinear' if name == 'inception' else 'bicubic'} to {side}",
            "dtype": str(dtype).removeprefix("torch."),
        }
        self._device = torch.device(device)
        self._net.eval().to(self._device, dtype).to(memory_format=torch.channels_last)
        self._net.requires_grad_(False)
        self.width = self(torch.zeros(1, 3, 1, 1, dtype=torch.uint8)).shape[1]

    def __call__(self, pixels: Tensor) -> Tensor:
        """Float32 features on the host, of (N, 1 or 3, H, W) uint8 images."""
        with torch.no_grad(), _full_precision():
            (features,) = self._net(pixels.to(self._device).expand(-1, 3, -1, -1))
        return features.float().cpu()

    def stages(self, images: Tensor) -> list[Tensor]:
        """Each channel's mean after each stage, for images from −1 to 1. It has a gradient."""
        if not isinstance(self._net, _Timm):
            raise ValueError("only a timm extractor shows its stages")
        x = self._net.prepared((images.to(self._device) / 2 + 0.5).expand(-1, 3, -1, -1))
        maps = self._net.net.forward_intermediates(x, intermediates_only=True)
        return [x.mean((2, 3), dtype=torch.float32).to(images.device) for x in maps]


@contextmanager
def _full_precision() -> Iterator[None]:
    """Scores and cached features must not depend on what the caller allows float32 to become."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # From the general to the particular, so that a setting which is inherited stays inherited.
    levels = backends, cudnn, cudnn.conv, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul
    with ExitStack() as stack:
        for level in levels:
            if (before := level.fp32_precision) != "ieee":
                stack.callback(setattr, level, "fp32_precision", before)
                level.fp32_precision = "ieee"
        yield


class _Timm(nn.Module):
    def __init__(self, name: str, state: dict[str, Tensor] | None, size: int | None) -> None:
        import timm

        super().__init__()
        options: dict[str, Any] = {}
        if name == "dinov2":
            name, size = DINOV2, size or DINOV2_SIZE
            options["img_size"] = size
        if state is not None:
            options["pretrained_cfg_overlay"] = {"state_dict": state}
        self.net: Any = timm.create_model(
            name.removeprefix("timm:"), True, num_classes=0, **options
        )
        config = self.net.pretrained_cfg
        self.size = size or config["input_size"][-1]
        self._mean, self._std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.net(self.prepared(pixels / 255)),)

    def prepared(self, images: Tensor) -> Tensor:
        shrinks = max(images.shape[2:]) > self.size
        x = F.interpolate(images, self.size, mode="bicubic", antialias=shrinks).clamp(0, 1)
        x = (x - self._mean.to(x)) / self._std.to(x)
        dtype = next(self.net.parameters()).dtype
        return x.to(dtype, memory_format=torch.channels_last)


def _fid_inception(state: dict[str, Tensor] | None) -> Any:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    # The library unpickles what it is given without restriction, so it gets tensors that we read.
    file = None
    if state is not None:
        torch.save(state, file := io.BytesIO())
        file.seek(0)
    return FeatureExtractorInceptionV3("inception", ["2048"], file)


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, "cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} must be a .safetensors or .pth file of tensors alone") from error
