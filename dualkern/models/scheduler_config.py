"""Reads a diffusers scheduler's config, and refuses by name what it would misread."""

import math
from collections.abc import Callable, Mapping
from inspect import signature
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..coefficients import PREDICTIONS
from ..schedule import Schedule, check_count

Config = Mapping[str, Any]

# Settings that mark a model without a table of βs. The values beside each one switch it off.
_FLOW, _SIGMAS = "a flow model", "a model of continuous noise levels"
_FOREIGN: dict[str, tuple[str, tuple[Any, ...]]] = {
    "use_flow_sigmas": (_FLOW, (False,)),
    "shift": (_FLOW, ()),
    "sigma_data": ("an EDM or consistency model", ()),
    "timestep_type": ("a network that takes noise levels for timesteps", ("discrete",)),
    "snr": (_SIGMAS, ()),
    "s_churn": (_SIGMAS, ()),
    "beta_min": (_SIGMAS, ()),
    "scaler": (_SIGMAS, ()),
    "snr_shift_scale": ("a shifted schedule", (1,)),
}


class _Kind(NamedTuple):
    wanted: str
    fits: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _one_of(*choices: str | None) -> _Kind:
    return _Kind(f"one of {', '.join(filter(None, choices))}", lambda value: value in choices)


_SWITCH = _Kind("true or false", lambda value: value in (True, False, None))
_NUMBER = _Kind("a number", _is_number)
_POSITIVE = _Kind("a number above 0", lambda x: x == math.inf or (_is_number(x) and x > 0))
_WHOLE = _Kind(
    "a whole number, with no decimal point",
    lambda value: _is_number(value) and isinstance(value, Integral),
)
_VARIANCES = "fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log"
LEARNED_VARIANCES = "learned", "learned_range"

# What each setting must be, and what its absence means.
_SETTINGS: dict[str, tuple[_Kind, Any]] = {
    "num_train_timesteps": (_WHOLE, 1000),
    "steps_offset": (_WHOLE, 0),
    "beta_start": (_NUMBER, 1e-4),
    "beta_end": (_NUMBER, 0.02),
    "trained_betas": (
        _Kind(
            "a list of numbers",
            lambda betas: betas is None or (np.ndim(betas) == 1 and _are_numbers(betas)),
        ),
        None,
    ),
    "rescale_betas_zero_snr": (_SWITCH, False),
    "prediction_type": (_one_of(*PREDICTIONS), "epsilon"),
    "variance_type": (_one_of(*_VARIANCES, *LEARNED_VARIANCES, None), None),
    "clip_sample": (_SWITCH, False),
    "clip_sample_range": (_POSITIVE, 1.0),
    "thresholding": (_SWITCH, False),
    "dynamic_thresholding_ratio": (
        _Kind("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1),
        0.995,
    ),
    "sample_max_value": (_POSITIVE, 1.0),
    "set_alpha_to_one": (_SWITCH, True),
    "timestep_spacing": (_one_of("leading", "trailing", "linspace"), "leading"),
}


def _are_numbers(values: Any) -> bool:
    return all(map(_is_number, values.tolist() if hasattr(values, "tolist") else values))


def setting(config: Config, name: str) -> Any:
    """The value of a setting, once it is known to be of the right kind."""
    kind, default = _SETTINGS[name]
    value = config.get(name, default)
    if not kind.fits(value):
        got = f"the string {value!r:.60}" if isinstance(value, str) else f"{value!r:.60}"
        raise ValueError(f"{name} must be {kind.wanted}; got {got}")
    return value


def check_settings(config: Config) -> None:
    """For a reader that takes them all. One that is out of use may be null."""
    has_ends = config["beta_schedule"] in ("linear", "scaled_linear", "sigmoid")
    used = {
        **dict.fromkeys(("beta_start", "beta_end"), has_ends and config["trained_betas"] is None),
        **dict.fromkeys(("dynamic_thresholding_ratio", "sample_max_value"), config["thresholding"]),
        "clip_sample_range": config["clip_sample"],
    }
    for name in _SETTINGS:
        if config[name] is not None or used.get(name, True):
            setting(config, name)


def class_defaults(config: Config) -> dict[str, Any]:
    """The options of the class that wrote a config. There are none if diffusers lacks the class."""
    from diffusers import schedulers

    name = str(config.get("_class_name")).replace("DualScheduler", "DDIMScheduler")
    if not isinstance(kind := getattr(schedulers, name, None), type):
        return {}
    options = signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return {option.name: option.default for option in options if option.default is not option.empty}


def check_discrete(config: Config, whole: bool = True) -> None:
    """Refuse a model that is not defined by a table of βs. A `whole` config must give the table."""
    options = class_defaults(config)
    config = {**options, **config}
    for name, (meaning, harmless) in _FOREIGN.items():
        if config.get(name) not in (None, *harmless):
            raise ValueError(
                f"the scheduler's {name}={config[name]!r} describes {meaning}, "
                "which is not supported"
            )
    if config.get("predict_epsilon") is False and config.get("prediction_type") != "sample":
        raise ValueError("predict_epsilon=False is an old spelling; set prediction_type to sample")
    # A config keeps the settings of any that it was made from, so its class has the last word.
    has_betas = "beta_schedule" in (options or config) or (
        not options and config.get("trained_betas") is not None
    )
    if not has_betas and (whole or options):
        owner = config.get("_class_name", "the scheduler")
        raise ValueError(f"{owner} has no beta_schedule; only models with one are supported")


def schedule_from_config(config: Config) -> Schedule:
    """The schedule that a diffusers scheduler's config describes, in float64."""
    betas = setting(config, "trained_betas")
    schedule = _named_schedule(config) if betas is None else Schedule.from_betas(betas)
    if not setting(config, "rescale_betas_zero_snr"):
        return schedule
    signal = schedule.alphas_cumprod.sqrt()
    return Schedule(((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2)


def _named_schedule(config: Config) -> Schedule:
    name, count = config.get("beta_schedule"), setting(config, "num_train_timesteps")
    check_count(count, "num_train_timesteps")
    if name == "squaredcos_cap_v2":
        return Schedule.cosine(count)
    start, end = setting(config, "beta_start"), setting(config, "beta_end")
    match name:
        case "linear":
            return Schedule.linear(count, start, end)
        case "scaled_linear":
            return Schedule.from_betas(np.linspace(start**0.5, end**0.5, count) ** 2)
        case "sigmoid":
            rise = 1 / (1 + np.exp(-np.linspace(-6, 6, count)))
            return Schedule.from_betas(start + (end - start) * rise)
    raise ValueError(
        "the scheduler's beta_schedule must be linear, scaled_linear, squaredcos_cap_v2 "
        f"or sigmoid; got {name!r}"
    )
