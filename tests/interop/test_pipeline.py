import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, DiffusionPipeline

import dualkern as dk
from dualkern.diffusers import DualPipeline, DualScheduler
from tests.fused.networks import error, unet
from tests.helpers import SCHEDULE

pytestmark = pytest.mark.filterwarnings("ignore:__array_:DeprecationWarning")  # diffusers' NumPy


def draw(pipe, **options):
    generators = [torch.Generator().manual_seed(i) for i in range(2)]
    return pipe(2, generators, num_inference_steps=4, output_type="pt", **options).images


@pytest.mark.parametrize("eta", [0.0, 0.5])
def test_it_draws_what_ddim_pipeline_does(eta, tmp_path):
    theirs = DDIMPipeline(unet(), DDIMScheduler())
    theirs.save_pretrained(tmp_path)
    ours = DualPipeline.from_pretrained(tmp_path)
    found = draw(ours, eta=eta, solver="ddim", spacing="leading", clip_mode="keep")
    assert isinstance(ours, DiffusionPipeline) and error(found, draw(theirs, eta=eta)) < 1e-4


def test_the_bundled_model_through_its_files(tmp_path):
    pipe = DualPipeline.from_pretrained("fashion-mnist").to("cpu")
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(DualPipeline.from_pretrained(tmp_path)), draw(pipe))
    (pictures,) = pipe(return_dict=False)
    assert [(picture.mode, picture.size) for picture in pictures] == [("L", (28, 28))]
    assert pipe(output_type="np").images.shape == (1, 28, 28, 1)
    assert pipe.to(torch.bfloat16).dtype is pipe.unet.dtype is torch.bfloat16
    assert draw(pipe).isfinite().all()
    assert list(pipe.components) == ["model"] and "DualPipeline" in repr(pipe)


def test_labels_by_name_or_index():
    options = {"clip": 1.0, "classes": "abcd", "null_class": True}
    pipe = DualPipeline(dk.Denoiser(unet("classes"), SCHEDULE, "epsilon", (3, 8, 8), **options))
    by_name = draw(pipe, class_labels="c", guidance_scale=2.0)
    assert torch.equal(by_name, draw(pipe, class_labels=torch.tensor([2, 2]), guidance_scale=2.0))
    assert not torch.equal(by_name, draw(pipe, class_labels=["c", "c"]))
    with pytest.raises(ValueError, match="one label, or 2"):
        draw(pipe, class_labels=[1, 2, 3])


def test_ddim_pipeline_replaces_the_scheduler_as_the_manual_warns():
    assert type(DDIMPipeline(unet(), DualScheduler()).scheduler) is DDIMScheduler


def small_pipe(net=None, prediction="epsilon", **options):
    return DualPipeline(dk.Denoiser(net or unet(), SCHEDULE, prediction, (3, 8, 8), **options))


def plain_loop(net, scheduler):
    generators = [torch.Generator().manual_seed(i) for i in range(2)]
    scheduler.set_timesteps(4)
    x = torch.cat([torch.randn(1, 3, 8, 8, generator=g) for g in generators])
    x = x * scheduler.init_noise_sigma
    noisy = {"generator": generators} if isinstance(scheduler, DDPMScheduler) else {}
    with torch.no_grad():
        for t in scheduler.timesteps:
            out = net(scheduler.scale_model_input(x, t), t).sample
            x = scheduler.step(out, t, x, **noisy).prev_sample
    return (x / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize(
    ("name", "options", "outputs"),
    [
        ("DDIM", {"beta_schedule": "scaled_linear", "prediction_type": "v_prediction"}, 3),
        ("DDPM", {"variance_type": "learned_range"}, 6),
        ("PNDM", {"skip_prk_steps": True, "beta_end": 0.004}, 3),
        ("DPMSolverMultistep", {"thresholding": True}, 3),
        ("EulerDiscrete", {"use_karras_sigmas": True, "beta_end": 0.004}, 3),
    ],
)
def test_an_assigned_scheduler_runs_as_in_diffusers(name, options, outputs):
    pipe = small_pipe(unet(out_channels=outputs), learned_variance=outputs == 6)
    own, before = pipe.scheduler, draw(pipe)
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler")(**options)
    found = draw(pipe)
    assert error(found, plain_loop(pipe.unet, pipe.scheduler)) < 1e-4
    pipe.scheduler = own
    assert torch.equal(draw(pipe), before) and error(found, before) > 0.01


@pytest.mark.parametrize("kind", [DualScheduler, DDIMScheduler])
@pytest.mark.parametrize("prediction", ["v_prediction", "epsilon", "sample"])
def test_a_guided_dual_model_under_an_assigned_scheduler(kind, prediction):
    options = {"clip": 2.0, "classes": "abcd", "null_class": True}
    pipe = small_pipe(unet("classes", out_channels=7), "dual", **options)
    guided = {"class_labels": "c", "guidance_scale": 2.0, "eta": 0.5}
    wanted = draw(pipe, solver="ddim", spacing="leading", clip_mode="keep", **guided)
    pipe.scheduler = kind.from_config(pipe.scheduler.config, prediction_type=prediction)
    assert error(draw(pipe, **guided), wanted) < 1e-4


def test_what_an_assigned_scheduler_cannot_do_is_refused(tmp_path):
    pipe = small_pipe(unet(out_channels=7), "dual")
    with pytest.raises(TypeError, match="scheduler must"):
        pipe.scheduler = "ddim"
    with pytest.raises(TypeError, match="num_inference_steps"):
        pipe(steps=3)
    for scheduler, options, named in [
        (DDIMScheduler(), {"solver": "unipc"}, "solver cannot"),
        (DDPMScheduler(), {"eta": 0.5}, "takes no eta"),
        (DDIMScheduler(num_train_timesteps=4000), {}, "starts at timestep 3000"),
        (diffusers.FlowMatchEulerDiscreteScheduler(), {}, "flow model"),
        (diffusers.EulerDiscreteScheduler(use_karras_sigmas=True), {}, "whole timesteps"),
    ]:
        pipe.scheduler = scheduler
        with pytest.raises(ValueError, match=named):
            draw(pipe, **options)
    with pytest.raises(ValueError, match="no place for a scheduler"):
        pipe.save_pretrained(tmp_path)


def test_an_assigned_model_or_network_and_an_edited_option():
    pipe, other = small_pipe(), small_pipe(unet("ddpm"))
    first, net, wanted = draw(pipe), pipe.unet, draw(other)
    pipe.model = other.model
    assert torch.equal(draw(pipe), wanted)
    pipe.unet = net
    assert torch.equal(draw(pipe), first)
    for timesteps in [900, 500], np.array([900, 500]):
        before = draw(pipe, timesteps=timesteps)
        timesteps[1] = 100
        assert not torch.equal(draw(pipe, timesteps=timesteps), before)


@pytest.mark.parametrize("scheduler", [None, DualScheduler(eta=1.0)])
def test_a_used_pipeline_copies_and_pickles(scheduler):
    pipe = small_pipe()
    draw(pipe, after_step=lambda x, t: None)
    pipe.scheduler = scheduler
    for _ in range(2):
        twins = copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))
        wanted = draw(pipe)
        assert all(t.unet is not pipe.unet and torch.equal(draw(t), wanted) for t in twins)


@pytest.mark.parametrize("scheduler", [None, diffusers.DPMSolverMultistepScheduler()])
def test_a_call_keeps_its_settings_when_another_overtakes_it(scheduler, monkeypatch):
    pipe = small_pipe(lambda x, t: (x * t.view(-1, 1, 1, 1) / 900).sin())
    pipe.scheduler = scheduler
    both_have_begun = threading.Barrier(2, timeout=30)

    def call(steps):
        return pipe(1, torch.Generator().manual_seed(0), 0.0, steps, output_type="pt").images

    def noise_after_waiting(*arguments):
        both_have_begun.wait()
        return diffusers.utils.torch_utils.randn_tensor(*arguments)

    wanted = [call(3), call(6)]
    monkeypatch.setattr("dualkern.diffusers.pipeline.randn_tensor", noise_after_waiting)
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(call, [3, 6]), wanted))
