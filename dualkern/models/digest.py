"""Tells models apart by what they hold, wherever their files are."""

from itertools import chain

import torch
from torch import Tensor

from ..storage.tensors import tensors_digest
from .denoiser import Denoiser


def model_digest(model: Denoiser) -> str:
    state = sorted(model.state_dict().items())
    weights = (x for _, x in state if isinstance(x, Tensor))
    # Half-precision weights are loaded as float32, and are still the same model.
    widened = (x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for x in weights)
    tensors = chain([model.schedule.alphas_cumprod], widened)
    return tensors_digest(tensors, (model.prediction, model.shape))
