"""A wrong argument is named, also when a call just like it has gone through before."""

import numpy as np
import pytest
import torch

import dualkern as dk
from tests.helpers import SCHEDULE, random_images

OUT, X, NOISE, Z = random_images()
T = torch.tensor([500, 600])
STEP = {"out": OUT, "x_t": X, "t": T, "t_prev": T - 9, "schedule": SCHEDULE}
LOSS = {"out": OUT, "x0": X, "noise": NOISE, "t": 1, "schedule": SCHEDULE}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": OUT[:, :6]}, r"out \(2C\+1 channels\) must have shape \(2, 7, 4, 8\)"),
        ({"out": OUT.long()}, "out .* must have dtype"),
        ({"out": OUT.double()}, "out .* must have dtype"),
        ({"out": OUT.to("meta")}, "out .* must be on x_t's device"),
        ({"out": [OUT]}, "out .* must be a tensor"),
        ({"out": dk.Heads(X, X, X)}, r"out.gate must have shape \(2, 1, 4, 8\)"),
        ({"out": dk.Heads(X, None, X[:, :1])}, "out.eps must be a tensor"),
        ({"x_t": X.byte()}, "x_t must have a floating-point dtype"),
        ({"x_t": X[0, 0]}, "x_t must have a batch, a channel and 1 to 3"),
        ({"x_t": X.numpy()}, "x_t must be a tensor"),
        ({"t": 1000}, "t must be from 0 to 999; got 1000"),
        ({"t": torch.tensor([500, -1])}, "t must be from 0 to 999; got -1"),
        ({"t": 600.0}, "t must be an int or an integer tensor"),
        ({"t": None}, "t must be an int or an integer tensor"),
        ({"t": T.float()}, "t must have an integer dtype"),
        ({"t": T[:1]}, r"t must have shape \(\) or \(2,\)"),
        ({"t": T.to("meta")}, "t must be on x_t's device"),
        ({"t_prev": T + 1}, "t_prev must be from -1 to t, here 500; got 501"),
        ({"t_prev": -2}, "t_prev must be from -1 to t"),
        ({"eta": 1.5}, "eta must be from 0 to 1"),
        ({"eta": float("nan")}, "eta must be from 0 to 1"),
        ({"eta": "1"}, "eta must be a number"),
        ({"eta": 0.5}, "noise is required"),
        ({"noise": Z[:1]}, "noise must have shape"),
        ({"clip": 0}, "clip must be above 0"),
        ({"clip_mode": "both"}, "clip_mode must be"),
        ({"channel_dim": 0}, "channel_dim must be"),
        ({"schedule": SCHEDULE.alphas_cumprod}, "schedule must be a dualkern.Schedule"),
    ],
)
def test_step_arguments(change, message):
    dk.dual_step(**STEP)
    for _ in range(2):
        with pytest.raises((ValueError, TypeError), match=message):
            dk.dual_step(**STEP | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": None}, "noise must be a tensor"),
        ({"t": True}, "t must be an int"),
        ({"t": 1.0}, "t must be an int"),
        ({"weights": (1, 1)}, "weights must be a tuple of three"),
        ({"weights": (1, 1, torch.ones(3))}, "weights must have shape"),
        ({"weights": (1, None, 1)}, "weights must be a number"),
        ({"reduction": "sum"}, "reduction must be"),
        ({"mask": torch.ones(4, 8)}, "mask must have x0's dimensions"),
        ({"mask": X.clone().requires_grad_()}, "mask must not require a gradient"),
    ],
)
def test_loss_arguments(change, message):
    dk.dual_loss(**LOSS)
    with pytest.raises((ValueError, TypeError), match=message):
        dk.dual_loss(**LOSS | change)


def test_a_mask_that_needs_a_gradient_is_refused_after_one_that_did_not():
    dk.dual_loss(**LOSS, mask=torch.ones_like(X))
    with pytest.raises(ValueError, match="mask must not require a gradient"):
        dk.dual_loss(**LOSS, mask=torch.ones_like(X, requires_grad=True))


def test_noise_is_required_only_where_a_step_adds_some():
    dk.dual_step(**STEP | {"t_prev": torch.tensor([-1, 600]), "eta": 1.0})
    with pytest.raises(ValueError, match="noise is required"):
        dk.dual_step(**STEP | {"t_prev": torch.tensor([-1, 599]), "eta": 1.0})
    with pytest.raises(ValueError, match="step_noise is required"):
        dk.dual_step_loss(OUT, X, NOISE, 5, 4, SCHEDULE, eta=1.0)


def test_predictions():
    with pytest.raises(ValueError, match="prediction must be one of"):
        dk.ddim_step(NOISE, X, 5, 4, SCHEDULE, "noising")
    with pytest.raises(ValueError, match="no signal"):
        dk.ddim_step(NOISE, X, 1, 0, dk.Schedule.from_betas([0.1, 1.0]))


def test_other_spellings_of_a_timestep():
    wanted = dk.q_sample(X, NOISE, 7, SCHEDULE)
    for t in (np.int64(7), torch.tensor(7), torch.tensor([7, 7], dtype=torch.uint8)):
        for _ in range(2):
            assert torch.equal(dk.q_sample(X, NOISE, t, SCHEDULE), wanted)
