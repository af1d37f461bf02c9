"""Tells models apart by what they hold, wherever their files are."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from ..storage.tensors import tensors_digest
from .denoiser import Denoiser
from .fingerprint import Fingerprint
from .placement import is_readable, modules_of, weights_fetched
from .sharing import exclusive_use


def model_digest(model: Denoiser) -> str:
    """The model also keeps a fingerprint of the weights that gave this digest, for `had_digest`."""
    modules = modules_of(model)
    if not is_readable(modules):
        raise ValueError("weights that diffusers has offloaded to disk cannot be read; load them")
    with exclusive_use(modules):
        with weights_fetched(modules):
            state = sorted(model.state_dict().items())
        weights = (x for _, x in state if isinstance(x, Tensor))
        # Half-precision weights are loaded as float32, and are still the same model.
        widened = (x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for x in weights)
        tensors = chain([model.schedule.alphas_cumprod], widened)
        digest = tensors_digest(tensors, (model.prediction, model.shape))
        if digest not in model.fingerprints:
            model.fingerprints[digest] = Fingerprint(modules, model.schedule, model.prediction)
    return digest


def had_digest(model: Denoiser, modules: Sequence[nn.Module], digest: str) -> bool:
    """Whether the model has this digest, or had it before a cast. `modules` are all its own."""
    if not is_readable(modules):
        return digest in model.fingerprints
    now, known = Fingerprint(modules, model.schedule, model.prediction), model.fingerprints
    if digest in known:
        return known[digest].recognises(now)
    return (
        not any(each.recognises(now) for each in known.values()) and model_digest(model) == digest
    )
