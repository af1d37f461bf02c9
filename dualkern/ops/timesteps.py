"""Checks on the values of timesteps. They run inside the op, where they cause no recompiling."""

import operator

from torch import Tensor

from ..backends.call import Inputs, Options


def check_timesteps(inputs: Inputs, options: Options) -> None:
    """Check what is on the host. On a device, a bad timestep makes its sample NaN."""
    t = _on_host(inputs.t, options.t_constant)
    if t and (min(t) < 0 or max(t) > options.last_timestep):
        bad = min(t) if min(t) < 0 else max(t)
        hint = ""
        if bad == len(inputs.levels) - 2:
            hint = ", where the schedule has no signal and epsilon says nothing about x0"
        raise ValueError(f"t must be from 0 to {options.last_timestep}; got {bad}{hint}")
    if not options.steps or (inputs.t_prev is None and options.t_prev_constant == -1):
        return

    t_prev = _on_host(inputs.t_prev, options.t_prev_constant)
    adds_noise = not t_prev or max(t_prev) >= 0
    if t_prev:
        limit = t or [options.last_timestep]
        t_prev, limit = (
            values * max(len(t_prev), len(limit)) if len(values) == 1 else values
            for values in (t_prev, limit)
        )
        if min(t_prev) < -1 or any(map(operator.gt, t_prev, limit)):
            bad, most = next(p for p in zip(t_prev, limit, strict=True) if not -1 <= p[0] <= p[1])
            raise ValueError(f"t_prev must be from -1 to t, here {most}; got {bad}")
        if t and options.eta and inputs.step_noise is None:
            adds_noise = any(0 <= to < start for to, start in zip(t_prev, limit, strict=True))
    if options.eta and adds_noise and inputs.step_noise is None and len(inputs.image):
        name = "noise" if inputs.noise is None else "step_noise"
        raise ValueError(f"{name} is required: a step with eta={options.eta} adds noise")


def beside_image(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    """Bring host timesteps to a kernel on another device; single ones travel as constants."""
    if inputs.image.is_cpu:
        return inputs, options
    for name in ("t", "t_prev"):
        values = getattr(inputs, name)
        if values is None or not values.is_cpu:
            continue
        if values.ndim:
            inputs = inputs._replace(**{name: values.to(inputs.image.device)})
        else:
            inputs, field = inputs._replace(**{name: None}), f"{name}_constant"  # type: ignore[arg-type]
            options = options._replace(**{field: getattr(options, field) + values.item()})
    return inputs, options


def _on_host(values: Tensor | None, constant: int) -> list[int]:
    if values is None:
        return [constant]
    if not values.is_cpu:
        return []
    return values.tolist() if values.ndim else [int(values)]
