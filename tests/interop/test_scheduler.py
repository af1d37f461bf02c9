"""DualScheduler against diffusers' own schedulers and pipelines."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler

import dualkern as dk
from dualkern.diffusers import DualScheduler
from tests.fused.networks import error, unet
from tests.helpers import DTYPES, SCHEDULE, assert_all_near, random_images

OPTIONS = [
    {},
    {"prediction_type": "sample", "clip_sample_range": 0.5},
    {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"},
    {"beta_schedule": "scaled_linear", "beta_end": 0.012, "clip_sample": False, "steps_offset": 1},
    {"set_alpha_to_one": False, "timestep_spacing": "trailing"},
    {"thresholding": True, "sample_max_value": 3.0, "dynamic_thresholding_ratio": 0.9},
    {"trained_betas": np.linspace(0.01, 0.2, 40).tolist(), "num_train_timesteps": 40},
    {
        "rescale_betas_zero_snr": True,
        "prediction_type": "v_prediction",
        "timestep_spacing": "trailing",
    },
]


def seeded(count=None):
    if count is None:
        return torch.Generator().manual_seed(0)
    return [torch.Generator().manual_seed(i) for i in range(count)]


def both_steps(ours, theirs, outputs=3, generators=None, device="cpu", **keywords):
    for scheduler in (ours, theirs):
        scheduler.set_timesteps(5, device)
    assert torch.equal(ours.timesteps, theirs.timesteps)
    out, x, *_ = random_images(device=device)
    for t in theirs.timesteps:
        found, wanted = (
            s.step(out[:, :outputs], t, x, generator=seeded(generators), **keywords)
            for s in (ours, theirs)
        )
        if wanted.prev_sample.isfinite().all():  # diffusers' float32 root can go negative
            yield t, found, wanted


def check_steps(steps):
    errors = [max(map(error, found.values(), wanted.values())) for _, found, wanted in steps]
    assert len(errors) >= 4 and max(errors) < 1e-4


@pytest.mark.parametrize("use_clipped_model_output", [False, True])
@pytest.mark.parametrize(("eta", "generators"), [(0.0, None), (0.6, None), (1.0, 2)])
@pytest.mark.parametrize("options", OPTIONS)
def test_it_steps_as_ddim_does(options, eta, generators, use_clipped_model_output):
    theirs = DDIMScheduler(**options)
    keywords = {"eta": eta, "use_clipped_model_output": use_clipped_model_output}
    ours = DualScheduler.from_config(theirs.config)
    check_steps(both_steps(ours, theirs, 3, generators, **keywords))


@pytest.mark.gpu
def test_timesteps_on_a_gpu():
    check_steps(both_steps(DualScheduler(), DDIMScheduler(), device="cuda", eta=0.5))


def test_the_options_and_defaults_are_ddims():
    ours, theirs = (
        inspect.signature(c.__init__).parameters for c in (DualScheduler, DDIMScheduler)
    )
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(ours[name].default == option.default for name, option in theirs.items())


@pytest.mark.parametrize("shape", [(4,), (2, 5), (2, 3, 2, 2, 2, 2)])
def test_samples_that_are_not_images(shape):
    results, (out, x) = [], torch.randn(2, *shape)
    for scheduler in (DualScheduler(), DDIMScheduler()):
        scheduler.set_timesteps(10)
        results.append(scheduler.step(out, 300, x, 0.5, False, seeded(), None, False))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("outputs", [3, 7])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_is_the_same_with_gradients(outputs, dtype, device):
    scheduler, (out, x, *_) = DualScheduler(), random_images(device=device, dtype=dtype)
    scheduler.set_timesteps(10)
    for t, image in ((500, x), (0, x.flip(0)), (500, x[:1].expand_as(x)), (123, x)):
        plain = scheduler.step(out[:, :outputs], t, image)
        tracked = scheduler.step(out[:, :outputs], t, image.detach().requires_grad_())
        assert tracked.prev_sample.requires_grad and plain[1] is plain.pred_original_sample
        assert_all_near(plain.to_tuple(), tracked.to_tuple())


def test_later_edits_and_copies():
    scheduler, (_, x, out, _) = DualScheduler(), random_images()
    scheduler.set_timesteps(10)
    scheduler.step(out, 500, x)
    scheduler.register_to_config(prediction_type="sample", clip_sample=False)
    for twin in (scheduler, copy.deepcopy(scheduler), pickle.loads(pickle.dumps(scheduler))):
        assert torch.equal(twin.step(out, 500, x).pred_original_sample, out)


def test_a_dual_output():
    scheduler, (out, x, *_) = DualScheduler(), random_images()
    scheduler.set_timesteps(10)
    x_prev, x0 = scheduler.step(out, 500, x, return_dict=False)
    assert error(x_prev, dk.dual_step(out, x, 500, 400, SCHEDULE, clip=1, clip_mode="keep")) < 1e-5
    assert error(x0, dk.dual_x0(out, x, 500, SCHEDULE, clip=1)) < 1e-5


def test_it_steps_to_the_next_timestep_in_its_list():
    scheduler, shape = DualScheduler(timestep_spacing="linspace"), (1, 1, 1, 1)
    scheduler.set_timesteps(10)
    eps = torch.full(shape, -1.0)
    x = scheduler.add_noise(torch.full(shape, 0.5), eps, torch.tensor(555))
    assert scheduler.step(eps, 555, x).prev_sample.item() == pytest.approx(-0.748948, abs=2e-6)
    scheduler.timesteps = torch.tensor([555])
    assert scheduler.step(eps, 555, x).prev_sample.item() == pytest.approx(0.5, abs=2e-6)


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
def test_it_gives_the_number_of_steps_asked_for(spacing):
    scheduler = DualScheduler(timestep_spacing=spacing, steps_offset=1)
    for steps in range(1, 1001):
        scheduler.set_timesteps(steps)
        t = scheduler.timesteps
        assert len(t) == steps and (t.diff() < 0).all() and 0 <= t[-1] <= t[0] < 1000
    for steps in (0, 1001):
        with pytest.raises(ValueError, match="num_inference_steps"):
            scheduler.set_timesteps(steps)


@pytest.mark.parametrize("method", ["add_noise", "get_velocity"])
@pytest.mark.parametrize("t", [[3, 900], [500], 20])
@pytest.mark.parametrize(("first", "second"), [((2, 3, 4, 4),) * 2, ((1, 5), (2, 5))])
def test_noising(method, t, first, second):
    given = torch.randn(first), torch.randn(second), torch.tensor(t)
    ours, theirs = (getattr(kind(), method)(*given) for kind in (DualScheduler, DDIMScheduler))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("x_dtype", [torch.float16, torch.float32])
def test_dtypes(out_dtype, x_dtype):
    _, x, out, _ = random_images()
    results = []
    for scheduler in (DualScheduler(), DDIMScheduler()):
        scheduler.set_timesteps(10)
        results.append(scheduler.step(out.to(out_dtype), 300, x.to(x_dtype), 0.5, False, seeded()))
    torch.testing.assert_close(*(r.prev_sample for r in results), atol=5e-3, rtol=5e-3)


def test_in_a_stock_pipeline_and_through_its_files(tmp_path):
    def draw(pipe):
        return pipe(2, seeded(2), 4, output_type="pt").images

    pipe = DDPMPipeline(unet(), DDPMScheduler(variance_type="fixed_large"))
    wanted = draw(pipe)
    pipe.scheduler = DualScheduler.from_config(pipe.scheduler.config, eta=1.0)
    assert error(draw(pipe), wanted) < 1e-4
    pipe.save_pretrained(tmp_path)
    scheduler = DualScheduler.from_pretrained(tmp_path, subfolder="scheduler")
    assert scheduler.config.eta == 1
    assert torch.equal(draw(DDPMPipeline.from_pretrained(tmp_path)), draw(pipe))
    assert dk.load(tmp_path).clip == 1


def test_mistakes():
    out, x, *_ = random_images()
    scheduler = DualScheduler()
    with pytest.raises(ValueError, match="set_timesteps"):
        scheduler.step(out, 5, x)
    scheduler.set_timesteps(2)
    with pytest.raises(ValueError, match="not both"):
        scheduler.step(out, 5, x, 1.0, generator=seeded(), variance_noise=x)
    with pytest.raises(ValueError, match="out must"):
        scheduler.step(out[:, :5], 5, x)
    with pytest.raises(ValueError, match="variance_type"):
        DualScheduler(eta=1.0, variance_type="huge")
