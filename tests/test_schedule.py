import copy
import pickle
from itertools import pairwise

import pytest
import torch

import dualkern as dk
from dualkern.schedule import SPACINGS
from tests.helpers import SCHEDULE, random_images


def test_linear_levels():
    wanted = [0.9999, 0.07858724288, 4.035829765e-5]
    assert SCHEDULE.alphas_cumprod.dtype == torch.float64
    assert SCHEDULE.alphas_cumprod[[0, 499, 999]].tolist() == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize("count", [10, 200, 4000])
def test_the_default_betas_end_in_noise_at_any_length(count):
    assert 0 < dk.Schedule.linear(count).alphas_cumprod[-1] < 1e-4


def test_cosine_levels():
    found = dk.Schedule.cosine().alphas_cumprod[[0, 499, 999]].tolist()
    assert found == pytest.approx([0.9999587158, 0.4938435904, 2.428767e-9], rel=1e-6)


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("schedule", [SCHEDULE, dk.Schedule.from_betas([0.1, 0.2, 0.3, 1.0])])
def test_every_step_count(schedule, spacing):
    for steps in range(1, len(schedule) + 1):
        found = schedule.timesteps(steps, spacing)
        assert len(found) == steps and {type(t) for t in found} == {int}
        assert all(a > b for a, b in pairwise([len(schedule), *found, -1]))
    for steps in (0, len(schedule) + 1, 2.0):
        with pytest.raises(ValueError, match="steps must be a whole number from 1 to"):
            schedule.timesteps(steps, spacing)


@pytest.mark.parametrize(
    ("spacing", "wanted"),
    [
        ("leading", [800, 600, 400, 200, 0]),
        ("trailing", [999, 799, 599, 399, 199]),
        ("linspace", [999, 749, 500, 250, 0]),
        ("quadratic", [800, 450, 200, 50, 0]),
    ],
)
def test_five_steps(spacing, wanted):
    assert SCHEDULE.timesteps(5, spacing) == wanted


def test_logsnr_is_even_in_log_snr():
    gaps = SCHEDULE.alphas_cumprod[SCHEDULE.timesteps(5, "logsnr")].logit().diff()
    assert gaps.tolist() == pytest.approx([(9.21024 + 10.11767) / 4] * 4, rel=0.01)


@pytest.mark.parametrize(
    "levels", [[], [[0.5]], [1.0, 0.5], [0.5, 0.6], [0.5, 0.5], [0.5, -0.1], [float("nan")], [0.0]]
)
def test_bad_levels_are_refused(levels):
    with pytest.raises(ValueError, match="alphas_cumprod must"):
        dk.Schedule.from_alphas_cumprod(levels)


@pytest.mark.parametrize("betas", [[0.0, 0.1], [1.0, 0.1], [0.1, 1.5]])
def test_bad_betas_are_refused(betas):
    with pytest.raises(ValueError, match="betas must"):
        dk.Schedule.from_betas(betas)


def test_a_schedule_stays_on_the_host_under_another_default_device():
    with torch.device("meta"):
        schedule = dk.Schedule.linear()
    torch.testing.assert_close(schedule.levels, SCHEDULE.levels, rtol=0, atol=0, equal_nan=True)


def test_a_used_schedule_copies_and_pickles():
    _, x, noise, _ = random_images()
    wanted = dk.q_sample(x, noise, 5, SCHEDULE)
    for twin in (copy.deepcopy(SCHEDULE), pickle.loads(pickle.dumps(SCHEDULE))):
        assert torch.equal(dk.q_sample(x, noise, 5, twin), wanted)
