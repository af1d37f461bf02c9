"""Noising, estimating x0 and stepping: one kernel with different coefficients."""

from torch import Tensor

from ..backends.call import Inputs, Options
from ..schedule import Schedule
from .checks import Heads, Image, Timestep, check_clip, check_eta, check_prediction, timed, unpack
from .route import route


def q_sample(
    x0: Tensor, noise: Tensor, t: Timestep, schedule: Schedule, *, channel_dim: int = 1
) -> Tensor:
    """The forward process: √ᾱ·x0 + √(1−ᾱ)·noise."""
    arguments = (noise, None, None, x0, None, None, None, t, -1, None, None, None)
    return route(_check_noising, arguments, schedule, (channel_dim,))[0]


def dual_x0(
    out: Tensor | Heads,
    x_t: Tensor,
    t: Timestep,
    schedule: Schedule,
    clip: float | None = None,
    *,
    clip_mode: str = "rederive",
    channel_dim: int = 1,
) -> Tensor:
    """A dual model's estimate of x0: its two heads' estimates, blended by the gate."""
    arguments = (*unpack(out), x_t, None, None, None, t, -1, None, None, None)
    return route(_check_step, arguments, schedule, ("dual", 0.0, clip, clip_mode, channel_dim))[0]


def dual_step(
    out: Tensor | Heads,
    x_t: Tensor,
    t: Timestep,
    t_prev: Timestep,
    schedule: Schedule,
    eta: float = 0.0,
    noise: Tensor | None = None,
    clip: float | None = None,
    *,
    clip_mode: str = "rederive",
    channel_dim: int = 1,
) -> Tensor:
    """A dual model's DDIM step from t to t_prev, where −1 is the clean image."""
    arguments = (*unpack(out), x_t, None, noise, None, t, t_prev, None, None, None)
    return route(_check_step, arguments, schedule, ("dual", eta, clip, clip_mode, channel_dim))[0]


def ddim_step(
    out: Tensor | Heads,
    x_t: Tensor,
    t: Timestep,
    t_prev: Timestep,
    schedule: Schedule,
    prediction: str = "epsilon",
    eta: float = 0.0,
    noise: Tensor | None = None,
    clip: float | None = None,
    *,
    clip_mode: str = "rederive",
    channel_dim: int = 1,
) -> Tensor:
    """The DDIM step of a model that predicts "epsilon", "sample", "v_prediction" or "mean"."""
    arguments = (*unpack(out), x_t, None, noise, None, t, t_prev, None, None, None)
    settings = (prediction, eta, clip, clip_mode, channel_dim)
    return route(_check_step, arguments, schedule, settings)[0]


def _check_noising(given: Inputs, schedule: Schedule, channel_dim: int) -> tuple[Inputs, Options]:
    image = Image(given.image, "x0", channel_dim)
    image.beside(given.out, "noise")
    return timed(given, image, schedule, "noising")


def _check_step(
    given: Inputs,
    schedule: Schedule,
    prediction: str,
    eta: float,
    clip: float | None,
    clip_mode: str,
    channel_dim: int,
) -> tuple[Inputs, Options]:
    check_prediction(prediction)
    image = Image(given.image, "x_t", channel_dim)
    image.heads((given.out, given.eps, given.gate), prediction == "dual")
    if given.step_noise is not None:
        image.beside(given.step_noise, "noise")
    return timed(given, image, schedule, prediction, check_eta(eta), *check_clip(clip, clip_mode))
