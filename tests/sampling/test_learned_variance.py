import pytest
import torch
from diffusers import DDPMScheduler

import dualkern as dk
from dualkern.fitting import tune
from dualkern.sampling.guidance import guide
from tests.bound import gaussian
from tests.helpers import SCHEDULE, SmallNet, random_images
from tests.models.test_loading import write_pipeline


def with_and_without(v=None):
    """One dual network; the first model also has its variance, or the constant v."""
    net = SmallNet(10)

    def varied(x, t, **cond):
        out = net(x, t, **cond)
        return out if v is None else torch.cat([out[:, :7], v + 0 * x], 1)

    options = {"schedule": SCHEDULE, "shape": (3, 4, 8), "clip": 1.0}
    plain = dk.Denoiser(lambda x, t, **cond: net(x, t, **cond)[:, :7], **options)
    return dk.Denoiser(varied, learned_variance=True, **options), plain


@pytest.mark.parametrize("steps", [1, 4, 25])
def test_a_learned_range_checkpoint_gives_diffusers_images(tmp_path, steps):
    scheduler = DDPMScheduler(variance_type="learned_range")
    model = dk.load(write_pipeline(tmp_path, scheduler, 6))
    assert (model.prediction, model.learned_variance) == ("epsilon", True)
    x = x_T = random_images((2, 3, 8, 8))[1]
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(0)
    for t in scheduler.timesteps:
        x = scheduler.step(model.net(x, t).sample.detach(), t, x, generator).prev_sample
    found = dk.Sampler(model, steps, "ddpm", "leading")(x_T, generator=generator.manual_seed(0))
    torch.testing.assert_close(found, x, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("v", "solver"), [(-1, "ddpm"), (1, "ddpm-large")])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"gate": "switch:500"}, {}),
        ({}, {"cond": {"label": 1.0}, "uncond": {}, "guidance": 2.0}),
    ],
    ids=["plain", "gate", "guidance"],
)
def test_the_ends_of_the_range_are_the_fixed_variances(v, solver, options, call):
    varied, plain = with_and_without(v)
    found = dk.Sampler(varied, 4, "ddpm", **options).sample(2, **call)
    torch.testing.assert_close(found, dk.Sampler(plain, 4, solver, **options).sample(2, **call))


def test_classifier_guidance_keeps_the_variance():
    varied, plain = (guide(x, lambda x, t: x.mean((1, 2, 3)), 5.0) for x in with_and_without(1))
    found = dk.Sampler(varied, 4, "ddpm").sample(2)
    torch.testing.assert_close(found, dk.Sampler(plain, 4, "ddpm-large").sample(2))


@pytest.mark.parametrize("options", [{}, {"eta": 1.0}, {"solver": "ddpm-large"}, {"gate": "mean"}])
def test_other_solvers_pass_over_it(options):
    found, wanted = (dk.Sampler(x, 4, **options).sample(2) for x in with_and_without())
    torch.testing.assert_close(found, wanted)


def test_a_table_is_fitted_as_without_it():
    models = with_and_without()
    for model in models:
        tune(model, 2, num=16)
    found, wanted = (dk.Sampler(model, 2, "tuned").sample(2) for model in models)
    torch.testing.assert_close(found, wanted)


def test_the_best_variance_restores_the_datas_spread():
    schedule = dk.Schedule([1 - 1e-5, 0.95, 0.7, 0.1, 1e-4])
    x_T, generator = random_images((8, 1, 32, 32))[1], torch.Generator().manual_seed(1)
    fixed, best = (
        dk.Sampler(gaussian.exact_model("epsilon", schedule, v), 5, "ddpm")(
            x_T, generator=generator
        )
        for v in (None, gaussian.best_variance(schedule))
    )
    assert fixed.std() < 0.6 * gaussian.STD and best.std() == pytest.approx(gaussian.STD, rel=0.03)


def test_missing_channels_are_named():
    model = dk.Denoiser(SmallNet(7), SCHEDULE, shape=(3, 4, 8), learned_variance=True)
    with pytest.raises(ValueError, match=r"learned_variance.*\(1, 10, 4, 8\)"):
        dk.Sampler(model, 2).sample(1)
