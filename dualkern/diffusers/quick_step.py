"""A scheduler's usual step, which has no noise and no gradient, as one prepared launch.

It is a solver's step, whose share for the next step is the estimate of x0 itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import backend_for, requested
from ..backends.call import Call, Inputs, Launch, Options
from ..backends.reference import working_dtype
from ..coefficients import COLUMNS, ESTIMATES, REACH, step_row
from ..ops.checks import Image, check_clip, check_prediction
from ..ops.context import is_traced, is_transformed

_ABSENT = (None,) * 8  # the inputs between the image and the levels


class _Prepared(NamedTuple):
    options: Options
    rows: dict[int, Tensor]
    launch: Launch


class QuickStep:
    def __init__(self) -> None:
        self._key: object = None
        self._timesteps: Tensor | None = None
        self._listed: list[int] = []
        self._prepared: _Prepared | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return QuickStep, ()  # a launch cannot be copied

    def __call__(
        self, scheduler: Any, out: Tensor, t: int | Tensor, x: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor] | None:
        """None where the general way is needed, which also reports any mistake."""
        if type(out) is not Tensor or type(x) is not Tensor or is_traced() or is_transformed():
            return None
        if out.requires_grad or x.requires_grad:
            return None
        if type(t) is Tensor and t.is_cpu and t.dtype is torch.int64 and not t.ndim:
            t = int(t)
        config = scheduler.config
        clip = config["clip_sample_range"] if config["clip_sample"] else None
        if self._timesteps is not scheduler.timesteps:  # each run makes them anew, mostly the same
            self._timesteps, self._listed = scheduler.timesteps, scheduler.timesteps.tolist()
        key = (
            (out.shape, out.stride(), out.dtype, out.is_cpu or out.device),
            (x.shape, x.stride(), x.dtype, x.is_cpu or x.device),
            (config["prediction_type"], clip, keep, requested.get()),
            (self._listed, scheduler.schedule, scheduler.num_inference_steps),
        )
        if key != self._key:
            self._prepared, self._key = _prepare(scheduler, out, x, clip, keep), key
        if self._prepared is None or type(t) is not int:
            return None

        options, rows, launch = self._prepared
        if (row := rows.get(t)) is None:
            return None
        x_prev, x0 = torch.empty_like(x), torch.zeros_like(x)
        # Made without their constructors, which are Python functions.
        inputs = tuple.__new__(Inputs, (out, None, None, x, *_ABSENT, row))
        launch(tuple.__new__(Call, (inputs, options, (x_prev,), (), row, (x0, None, None))))
        return x_prev, x0


def _prepare(
    scheduler: Any, out: Tensor, x: Tensor, clip: float | None, keep: bool
) -> _Prepared | None:
    if scheduler.num_inference_steps is None or not 3 <= x.ndim <= 5 or out.dtype is not x.dtype:
        return None
    dual = out.shape[1:2] == (2 * x.shape[1] + 1,)
    if not dual and out.shape != x.shape:
        return None
    prediction = "dual" if dual else scheduler.config.prediction_type
    check_prediction(prediction)
    Image(x, "x_t", 1).heads((out, None, None), dual)
    bound, keep = check_clip(clip, "keep" if keep else "rederive")
    options = Options(0, -1, 0, 0, dual, 1, 0.0, bound, keep)

    schedule, t = scheduler.schedule, scheduler.timesteps.cpu().long()
    t = t[(t >= 0) & (t <= schedule.last_timestep(prediction))]
    t_prev = scheduler.next_timesteps(t.device)[t]
    steps = torch.stack(step_row(schedule.levels, t, t_prev, 0.0, COLUMNS[prediction], keep), 1)
    shares = steps.new_zeros(len(t), REACH, ESTIMATES)
    shares[:, 1, 0] = 1
    table = torch.cat([steps, shares.flatten(1)], 1).to(x.device, working_dtype(x))

    inputs, result = Inputs(out, None, None, x, *_ABSENT, table), torch.empty_like(x)
    call = Call(inputs, options, (result,), (), table, (result, None, None))
    rows = dict(zip(t.tolist(), table, strict=True))
    return _Prepared(options, rows, backend_for(x, requested.get())(call))
