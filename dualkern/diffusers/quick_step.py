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
from .tables import edits

_ABSENT = (None,) * 8  # the inputs between the image and the levels
_HOST = torch.device("cpu")


class _Prepared(NamedTuple):
    options: Options
    rows: dict[int, Tensor]
    launch: Launch


class QuickStep:
    def __init__(self) -> None:
        self._seen: tuple[object, object, object] = None, None, None
        # One attribute, so that a thread never pairs its own key with another's launch.
        self._kept: tuple[object, _Prepared | None] = None, None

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
        if type(t) is not int:
            return None
        config = scheduler.config
        clip = config.clip_sample_range if config.clip_sample else None
        key = (
            (out.shape, out.stride(), out.dtype, out.is_cpu or out.device),
            (x.shape, x.stride(), x.dtype, x.is_cpu or x.device),
            (config.prediction_type, clip, keep, requested.get()),
            self._course(scheduler),
        )
        known, prepared = self._kept
        if key != known:
            prepared = _prepare(scheduler, out, x, clip, keep)
            self._kept = key, prepared
        if prepared is None:
            return None

        options, rows, launch = prepared
        if (row := rows.get(t)) is None:
            return None
        x_prev, x0 = torch.empty_like(x), torch.zeros_like(x)
        # Made without their constructors, which are Python functions.
        inputs = tuple.__new__(Inputs, (out, None, None, x, *_ABSENT, row))
        launch(tuple.__new__(Call, (inputs, options, (x_prev,), (), row, (x0, None, None))))
        return x_prev, x0

    def _course(self, scheduler: Any) -> object:
        """The levels and the steps between them, by value: each run makes its timesteps anew."""
        levels, listed = scheduler.alphas_cumprod, scheduler.timesteps
        final, steps = scheduler.final_alpha_cumprod, scheduler.num_inference_steps
        state = id(levels), edits(levels), id(listed), edits(listed), id(final), steps
        seen, course, _ = self._seen
        if state != seen:
            course = scheduler.schedule, scheduler.next_timesteps(_HOST).tolist(), steps
            self._seen = state, course, (levels, listed, final)  # held, so no id is reused
        return course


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

    schedule = scheduler.schedule_for(prediction)
    t = torch.as_tensor(scheduler.timesteps).cpu().long()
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
