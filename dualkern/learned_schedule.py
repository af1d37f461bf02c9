"""A noise schedule that is trained with its model (Kingma et al. 2021)."""

import torch
from torch import Tensor, nn

from .coefficients import level_table
from .schedule import Schedule

# Within these, ᾱ stays below 1 and falls strictly in float64, whatever the weights become.
LOG_SNR_LIMIT, LOG_SLOPE_LIMIT = 20.0, 4.0
HIDDEN = 16


class DifferentiableSchedule(Schedule):
    """Stands in for a Schedule in the ops, which then pass gradients on to `alphas_cumprod`.

    They run as plain torch. The values are not checked, since that would wait for the device.
    """

    def __init__(self, alphas_cumprod: Tensor) -> None:
        self._alphas_cumprod = alphas_cumprod.double()
        self.levels = level_table(self._alphas_cumprod)
        self.num_timesteps, self.ends_without_signal = len(alphas_cumprod), False
        self.prepared_calls = {}

    def levels_on(self, device: torch.device) -> Tensor:
        return self.levels.to(device)


class LearnedSchedule(nn.Module):
    """A monotone network for ω = −log SNR, which begins as the schedule `start`.

    Its two ends are weights. Between them ω is the running sum of positive steps: `start`'s own,
    each scaled by a small network. A call gives the schedule for one pass through the ops.
    """

    places: Tensor
    log_steps: Tensor

    def __init__(self, start: Schedule) -> None:
        super().__init__()
        omega = -start.alphas_cumprod.logit()
        first, last = omega[[0, -1]].tolist()
        if not -LOG_SNR_LIMIT < first < 0 < last < LOG_SNR_LIMIT:
            raise ValueError(
                f"a learned schedule must start from one whose log SNR falls through 0 and stays "
                f"within ±{LOG_SNR_LIMIT:g}; this one runs from {-first:.3g} to {-last:.3g}"
            )
        places = (omega[1:, None] - first) / (last - first)
        self.register_buffer("places", places.float(), persistent=False)
        self.register_buffer("log_steps", omega.diff().log().float(), persistent=False)
        self.ends = nn.Parameter((omega[[0, -1]].abs() / LOG_SNR_LIMIT).logit().float())
        self.centres = nn.Parameter(torch.linspace(0, 1, HIDDEN))
        self.heights = nn.Parameter(torch.zeros(HIDDEN))

    def omega(self) -> Tensor:
        """−log SNR at each timestep, in float64."""
        hidden = (HIDDEN * (self.places - self.centres)).double().tanh()
        slopes = LOG_SLOPE_LIMIT * ((hidden * self.heights).sum(1) / LOG_SLOPE_LIMIT).tanh()
        risen = nn.functional.pad((self.log_steps + slopes).softmax(0).cumsum(0), (1, 0))
        below, above = LOG_SNR_LIMIT * self.ends.double().sigmoid()
        return (below + above) * risen - below

    def forward(self) -> DifferentiableSchedule:
        return DifferentiableSchedule((-self.omega()).sigmoid())

    def fixed(self) -> Schedule:
        """The schedule as it is now, for samplers and files. Waits for the device."""
        return Schedule((-self.omega().detach()).sigmoid())
