"""Samples a Denoiser with any of diffusers' schedulers, as diffusers' own pipelines would."""

import copy
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ..coefficients import SIGNAL, SPREAD
from ..models import Denoiser
from ..models.scheduler_config import LEARNED_VARIANCES, check_discrete, setting
from ..ops import Heads, ddim_step
from ..sampling.conditioning import Conditioning, checked_branches
from ..sampling.network import Network
from ..sampling.noise import Generators
from ..schedule import check_count

_READ_BY_DIFFUSERS = "epsilon", "sample", "v_prediction"


def config_for(model: Denoiser) -> dict[str, Any]:
    """A config from which any scheduler with βs can be made for this model."""
    levels = model.schedule.alphas_cumprod
    betas = 1 - levels / torch.cat([levels.new_ones(1), levels[:-1]])
    # Other outputs are converted, and v is the one form that says what x0 is at every level.
    prediction = model.prediction if model.prediction in _READ_BY_DIFFUSERS else "v_prediction"
    return {
        "num_train_timesteps": len(betas),
        "trained_betas": betas.tolist(),
        "prediction_type": prediction,
        "clip_sample": model.clip is not None,
        "clip_sample_range": model.clip or 1.0,
        "variance_type": "learned_range" if model.learned_variance else "fixed_small",
    }


def run_scheduler(
    scheduler: Any,
    model: Denoiser,
    steps: int,
    eta: float,
    x_T: Tensor,
    cond: Conditioning,
    guidance: float,
    generator: Generators,
) -> Tensor:
    config = vars(scheduler.config)  # schedulers read the attributes, which users may have set
    check_discrete(config)
    check_count(steps, "num_inference_steps", most=len(model.schedule))
    scheduler = copy.deepcopy(scheduler)  # it has state, and other threads may be using it
    taken = signature(scheduler.step).parameters
    if eta and "eta" not in taken:
        raise ValueError(f"this {type(scheduler).__name__} takes no eta; leave it out")
    keywords = {
        name: x for name, x in {"eta": eta, "generator": generator}.items() if name in taken
    }
    scheduler.set_timesteps(steps, device=x_T.device)

    listed = scheduler.timesteps.tolist()
    if max(listed) >= len(model.schedule):
        raise ValueError(
            f"the scheduler starts at timestep {max(listed):g}, and the model has "
            f"{len(model.schedule)}; make it from pipe.scheduler.config"
        )
    whole = all(t == int(t) for t in listed)
    if not whole and model.prediction not in _READ_BY_DIFFUSERS:
        raise ValueError(
            f"a {model.prediction} model needs whole timesteps, and this "
            f"{type(scheduler).__name__} gives fractions; try timestep_spacing='trailing' "
            "without use_karras_sigmas, or another scheduler"
        )
    network = Network(model, [int(t) for t in listed], fuse=whole)
    branches = [
        {name: value.to(x_T.device) for name, value in branch.items()}
        for branch in checked_branches(model, len(x_T), cond, None, guidance)
        if branch is not None
    ]
    prediction = setting(config, "prediction_type")
    # Some schedulers keep a variance_type that they were handed and do not read.
    takes_variance = config.get("variance_type") in LEARNED_VARIANCES and (
        "variance_type" in signature(type(scheduler)).parameters
    )

    def predict(x_t: Tensor, t: Tensor) -> Tensor:
        outputs, variances = [], []
        for branch in branches:
            out, variance = model.split(network(x_t, t, **branch), x_t)
            # Copies, since the fused network writes its next output over this one.
            outputs.append(_readable(model, out, x_t, t, prediction).to(x_t, copy=True))
            variances.append(None if variance is None else variance.to(x_t, copy=True))
        guided = outputs[1].lerp(outputs[0], guidance) if outputs[1:] else outputs[0]
        if variances[0] is None or not takes_variance:
            return guided
        return torch.cat([guided, variances[0]], model.channel_dim)

    x = x_T * scheduler.init_noise_sigma
    with network.running(x_T):
        for t in scheduler.timesteps:
            each = (t.long() if whole else t).repeat(len(x))
            out = predict(scheduler.scale_model_input(x, t), each)
            x = scheduler.step(out, t, x, **keywords).prev_sample
    return x


def _readable(
    model: Denoiser, out: Tensor | Heads, x_t: Tensor, t: Tensor, prediction: str
) -> Tensor:
    """An output that diffusers has no name for becomes the one that the scheduler expects."""
    if isinstance(out, Tensor) and model.prediction in _READ_BY_DIFFUSERS:
        return out
    schedule = model.schedule
    x0 = ddim_step(out, x_t, t, -1, schedule, model.prediction, channel_dim=model.channel_dim)
    levels = schedule.levels_on(x_t.device)[t + 1].to(x_t).view(len(t), -1, *[1] * (x_t.ndim - 1))
    signal, spread = levels[:, SIGNAL], levels[:, SPREAD]
    match prediction:
        case "sample":
            return x0
        case "epsilon":
            return (x_t - signal * x0) / spread
        case "v_prediction":
            return (signal * x_t - x0) / spread
    known = ", ".join(_READ_BY_DIFFUSERS)
    raise ValueError(f"the scheduler's prediction_type must be one of {known}; got {prediction!r}")
