"""Noising, estimating x0 and stepping: one kernel with different coefficients."""

from torch import Tensor

from ..backends.call import Inputs, Options
from ..coefficients import COLUMNS, PREDICTIONS
from ..schedule import Schedule
from .checks import Heads, Image, Timestep, check_clip, check_eta
from .route import levels_for, route


def q_sample(
    x0: Tensor, noise: Tensor, t: Timestep, schedule: Schedule, *, channel_dim: int = 1
) -> Tensor:
    """The forward process: √ᾱ·x0 + √(1−ᾱ)·noise."""
    image = Image(x0, "x0", channel_dim)
    return _step(image, (image.beside(noise, "noise"), None, None), x0, t, -1, schedule, "noising")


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
    return dual_step(
        out, x_t, t, -1, schedule, clip=clip, clip_mode=clip_mode, channel_dim=channel_dim
    )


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
    image = Image(x_t, "x_t", channel_dim)
    heads = image.heads(out)
    return _step(image, heads, x_t, t, t_prev, schedule, "dual", eta, noise, clip, clip_mode)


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
    image = Image(x_t, "x_t", channel_dim)
    heads = model_heads(image, out, prediction)
    return _step(image, heads, x_t, t, t_prev, schedule, prediction, eta, noise, clip, clip_mode)


def check_prediction(prediction: str) -> None:
    if prediction not in PREDICTIONS:
        raise ValueError(f"prediction must be one of {', '.join(PREDICTIONS)}; got {prediction!r}")


def model_heads(
    image: Image, out: Tensor | Heads, prediction: str
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    check_prediction(prediction)
    if prediction == "dual":
        return image.heads(out)
    return image.beside(out, "out"), None, None  # type: ignore[arg-type]


def _step(
    image: Image,
    heads: tuple[Tensor, Tensor | None, Tensor | None],
    x_t: Tensor,
    t: Timestep,
    t_prev: Timestep,
    schedule: Schedule,
    kind: str,
    eta: float = 0.0,
    noise: Tensor | None = None,
    clip: float | None = None,
    clip_mode: str = "rederive",
) -> Tensor:
    levels = levels_for(x_t, schedule)
    t_values, t_constant = image.timestep(t, "t")
    prev_values, prev_constant = image.timestep(t_prev, "t_prev")
    if noise is not None:
        image.beside(noise, "noise")
    inputs = Inputs(*heads, x_t, None, noise, None, levels, t_values, prev_values)
    options = Options(
        *(t_constant, prev_constant, schedule.last_timestep(kind), COLUMNS[kind], kind == "dual"),
        *(image.channel_dim, check_eta(eta), *check_clip(clip, clip_mode)),
    )
    return route(inputs, options)[0]
