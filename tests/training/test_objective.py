import pytest
import torch

import dualkern as dk
from dualkern.training.objective import Objective, loss_weights
from tests.helpers import SCHEDULE
from tests.training.runs import finish, logged

BASELINES = ["epsilon", "sample", "v_prediction", "mean"]
T = torch.tensor([0, 10, 499, 999])


@pytest.mark.parametrize("prediction", BASELINES)
def test_a_baseline_is_trained_towards_what_samplers_expect_of_it(prediction):
    x0, noise = torch.randn(2, 4, 3, 2, 2, generator=torch.Generator().manual_seed(0)).double()
    out = torch.zeros_like(x0, requires_grad=True)
    objective = Objective(dk.Denoiser(lambda x, t: out, SCHEDULE, prediction), "paper")
    objective(x0, noise, T).total.backward()
    best = -out.grad * out.numel() / 2  # the minimum of a mean square
    found = dk.ddim_step(best, dk.q_sample(x0, noise, T, SCHEDULE), T, -1, SCHEDULE, prediction)
    # The targets are float32, and a mean's error reaches x0 8,000 times larger at t = 999.
    torch.testing.assert_close(found, x0, atol=2e-3, rtol=0)

    finish("run", 1, prediction=prediction)
    assert dk.load("run").prediction == prediction and logged("run")[0]["error"] > 0


def test_the_weights_of_each_timestep():
    def weights(prediction, weighting):
        return loss_weights(SCHEDULE, prediction, weighting)[:, T]

    alpha_bar = SCHEDULE.alphas_cumprod[T]
    snr = alpha_bar / (1 - alpha_bar)
    capped = snr.clamp(max=5)
    torch.testing.assert_close(weights("sample", "min-snr")[0], capped)
    torch.testing.assert_close(weights("epsilon", "min-snr")[0], capped / snr)
    torch.testing.assert_close(weights("v_prediction", "min-snr")[0], capped / (snr + 1))
    assert weights("dual", "paper").eq(1).all()

    before = torch.cat([torch.ones(1), SCHEDULE.alphas_cumprod])[T]
    b = before.sqrt() * (1 - alpha_bar / before) / (1 - alpha_bar)
    torch.testing.assert_close(weights("dual", "uniform")[2], b**-2)
    torch.testing.assert_close(weights("dual", "balanced")[2], (1 + snr) / b**2)
    wanted = torch.stack([capped, capped / snr, capped / b**2])
    torch.testing.assert_close(weights("dual", "min-snr"), wanted)
