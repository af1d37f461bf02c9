"""Tells models apart by what they hold, wherever their files are."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .denoiser import Denoiser


def tensors_digest(tensors: Iterable[Tensor], context: Any = None) -> str:
    digest = hashlib.sha256(repr(context).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def model_digest(model: Denoiser) -> str:
    state = sorted(model.state_dict().items())
    weights = (x for _, x in state if isinstance(x, Tensor))
    # Half-precision weights are loaded as float32, and are still the same model.
    widened = (x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for x in weights)
    tensors = chain([model.schedule.alphas_cumprod], widened)
    return tensors_digest(tensors, (model.prediction, model.shape))
