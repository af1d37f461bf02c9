import runpy

import pytest
import torch

import dualkern as dk
from tests.helpers import SCHEDULE, assert_near, random_images


@pytest.mark.parametrize(("width", "calls"), [(1, 10), (2, 16)])
def test_where_the_heads_agree_every_branch_is_ddim(request, width, calls):
    def agreeing(x, t):
        eps = torch.tanh(x)
        return torch.cat([dk.ddim_step(eps, x, t, -1, SCHEDULE), eps, x[:, :1]], 1)

    search = runpy.run_path(request.config.rootpath / "examples/beam_search.py")["beam_search"]
    model, x_T = dk.Denoiser(agreeing, SCHEDULE), random_images()[1]
    images, counted = search(model, x_T, 4, width)
    assert counted == calls
    assert_near(images, dk.Sampler(model, 4, "ddim")(x_T))
