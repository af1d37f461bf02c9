"""DualScheduler in place of DDIMScheduler and DDPMScheduler, in every way that they are used."""

import copy
import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from dualkern.diffusers import DualScheduler
from tests.fused.networks import error

KINDS = DDIMScheduler, DDPMScheduler
OUT, X = torch.randn(2, 2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
CHOICES = {
    "num_train_timesteps": [1000, 200],
    "beta_schedule": ["linear", "scaled_linear", "squaredcos_cap_v2"],
    "beta_start": [1e-4, 0.00085],
    "beta_end": [0.02, 0.012],
    "prediction_type": ["epsilon", "sample", "v_prediction"],
    "clip_sample": [True, False],
    "clip_sample_range": [1.0, 0.5],
    "thresholding": [False, False, True],
    "dynamic_thresholding_ratio": [0.995, 0.8],
    "sample_max_value": [1.0, 2.5],
    "timestep_spacing": ["leading", "trailing"],
    "steps_offset": [0, 1],
    "set_alpha_to_one": [True, False],
    "rescale_betas_zero_snr": [False, False, True],
}
DDPM_CHOICES = CHOICES | {
    "beta_schedule": [*CHOICES["beta_schedule"], "sigmoid", "laplace"],
    "timestep_spacing": ["leading", "trailing", "linspace"],
    "variance_type": ["fixed_small", "fixed_small_log", "fixed_large", "learned", "learned_range"],
}


def pair(kind, steps=5, **options):
    theirs = kind.from_config(options)
    ours = DualScheduler.from_config(theirs.config, eta=float(kind is DDPMScheduler))
    for scheduler in (ours, theirs) if steps else ():
        scheduler.set_timesteps(steps)
    return ours, theirs


def check_step(schedulers, t, out=OUT, x=X, **keywords):
    """Both results, and the generator's state, agree wherever diffusers' are finite."""
    generators = [torch.Generator().manual_seed(int(t)) for _ in schedulers]
    found, wanted = (
        s.step(out, t, x, generator=generator, return_dict=False, **keywords)
        for s, generator in zip(schedulers, generators, strict=True)
    )
    assert torch.equal(*(generator.get_state() for generator in generators))
    if not wanted[0].isfinite().all():
        return False
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, theirs) < 1e-4
    return True


def check_run(schedulers, out=OUT, **keywords):
    ours, theirs = schedulers
    assert list(map(int, ours.timesteps)) == list(map(int, theirs.timesteps))
    agreed = [check_step(schedulers, t, out, **keywords) for t in theirs.timesteps]
    assert sum(agreed) >= max(len(agreed) - 1, 1)


def with_variance(kind):
    return torch.cat([OUT, X.sigmoid()], 1) if str(kind).startswith("learned") else OUT


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("kind", KINDS)
def test_any_mix_of_options(kind, seed):
    choose = random.Random(seed).choice
    choices = CHOICES if kind is DDIMScheduler else DDPM_CHOICES
    options = {name: choose(values) for name, values in choices.items()}
    if options["rescale_betas_zero_snr"] and options["prediction_type"] == "epsilon":
        options["clip_sample"] = True  # or else x0 is infinite
    keywords = {"eta": choose([0, 0.3, 1]), "use_clipped_model_output": choose([False, True])}
    out = with_variance(options.get("variance_type"))
    check_run(pair(kind, **options), out, **(keywords if kind is DDIMScheduler else {}))


def test_step_has_the_signature_that_pipelines_look_for():
    for kind in KINDS:
        ours, theirs = (inspect.signature(s.step).parameters for s in pair(kind))
        assert [name for name in ours if name != "options"] == list(theirs)
    assert "eta" not in inspect.signature(DualScheduler(eta=0.5).step).parameters


def test_a_schedulers_own_eta_gives_way_to_a_keyword():
    ours, theirs = DualScheduler(eta=1.0), pair(DDIMScheduler)[1]
    ours.set_timesteps(5)
    for eta in 0.0, 0.4, 1.0:
        check_run((ours, theirs), eta=eta)
    with pytest.raises(TypeError, match="by keyword"):
        ours.step(OUT, 400, X, 0.4)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("variance", ["fixed_small", "fixed_large", "learned_range"])
def test_chosen_timesteps(form, variance):
    ours, theirs = pair(DDPMScheduler, None, variance_type=variance)
    ours.set_timesteps(timesteps=form([901, 333, 20]))
    theirs.set_timesteps(timesteps=[901, 333, 20])
    check_run((ours, theirs), with_variance(variance))
    assert [int(ours.previous_timestep(t)) for t in (901, 333, 20)] == [333, 20, -1]
    assert torch.equal(ours._get_variance(333, X), theirs._get_variance(333, X))


@pytest.mark.parametrize("timesteps", [[], [5, 5], [3, 9], [1000, 2], [5, -1], [[5]]])
def test_bad_timesteps_are_refused(timesteps):
    with pytest.raises(ValueError, match="timesteps must"):
        DualScheduler().set_timesteps(timesteps=timesteps)


def test_ddpm_steps_without_set_timesteps():
    for t in 999, 1, 0:
        assert check_step(pair(DDPMScheduler, None, beta_start=0.01), t)


def test_fixed_large_log_is_the_large_variance():
    ours = pair(DDPMScheduler, variance_type="fixed_large_log")[0]
    check_run((ours, pair(DDPMScheduler, variance_type="fixed_large")[1]))


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_of_timestep_and_count(kind):
    forms = [400, np.int64(400), np.int32(400), np.array(400), torch.tensor([400])]
    for steps in 5, 5.0, np.int64(5), torch.tensor(5):
        schedulers = pair(kind)
        schedulers[0].set_timesteps(steps)
        for t in *forms, torch.tensor(400, dtype=torch.int32):
            assert check_step(schedulers, t)
    for t, mistake in (400.5, TypeError), (1000, ValueError), (-1, ValueError):
        with pytest.raises(mistake, match="timestep must"):
            schedulers[0].step(OUT, t, X)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("out", "x"),
    [
        (OUT[:1], X),
        (OUT, X[:1]),
        (OUT, X.double()),
        (OUT[:, 0, 0], X[:, 0, 0]),
        (OUT.view(2, 3, 2, 2, 2, 2).transpose(2, 5), X.view(2, 3, 2, 2, 2, 2).transpose(2, 5)),
    ],
)
def test_shapes_and_dtypes(kind, out, x):
    keywords = {"eta": 0.5} if kind is DDIMScheduler else {}
    assert check_step(pair(kind), 400, out, x, **keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_the_global_generator_and_one_for_each_image(kind):
    keywords, ends = {"eta": 1.0} if kind is DDIMScheduler else {}, []
    for scheduler in pair(kind):
        torch.manual_seed(0)
        generators, x = [torch.Generator().manual_seed(i) for i in range(2)], X
        for generator in None, generators:
            for t in scheduler.timesteps:
                x = scheduler.step(OUT, t, x, generator=generator, **keywords).prev_sample
        ends.append(
            torch.cat([x.flatten(), torch.randn(9), torch.randn(9, generator=generator[1])])
        )
    assert error(*ends) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("betas", [{"beta_end": 0.3}, {"beta_end": 0.999}, {"beta_start": 0.0}])
def test_betas_whose_levels_float32_cannot_tell_apart(kind, prediction, betas):
    ours, theirs = schedulers = pair(kind, 10, prediction_type=prediction, **betas)
    assert sum(check_step(schedulers, t) for t in theirs.timesteps) >= 5
    assert all(ours.step(OUT, t, X).prev_sample.isfinite().all() for t in ours.timesteps)
    noised = (s.add_noise(X, OUT, torch.tensor([0, 999])) for s in schedulers)
    torch.testing.assert_close(*noised)


def scale_in_place(scheduler):
    scheduler.alphas_cumprod[300:] *= 0.5


EDITS = [
    lambda s: setattr(s.config, "clip_sample", False),
    lambda s: setattr(s.config, "clip_sample_range", 0.3),
    lambda s: setattr(s.config, "prediction_type", "v_prediction"),
    lambda s: setattr(s.config, "thresholding", True),
    lambda s: setattr(s.config, "variance_type", "fixed_large"),
    lambda s: (setattr(s.config, "timestep_spacing", "trailing"), s.set_timesteps(5)),
    lambda s: s.register_to_config(clip_sample=False),
    lambda s: setattr(s, "alphas_cumprod", s.alphas_cumprod**2),
    lambda s: setattr(s, "final_alpha_cumprod", s.alphas_cumprod[0]),
    lambda s: setattr(s, "timesteps", s.timesteps[2:]),
    lambda s: setattr(s, "timesteps", s.timesteps[:3]),
    lambda s: setattr(s, "timesteps", s.timesteps[:1].clone()),
    lambda s: setattr(s, "timesteps", s.timesteps[1:3].int()),
    lambda s: s.timesteps.add_(7),
    lambda s: vars(s).update(copy.deepcopy(vars(s))),
    scale_in_place,
]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_after_a_run(kind, edit, inference):
    with torch.inference_mode(inference):
        check_run(schedulers := pair(kind))
        for scheduler in schedulers:
            edit(scheduler)
        check_run(schedulers)


@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_thresholding_that_does_not_bite_leaves_a_dual_step_alone(eta):
    out, results = 0.05 * torch.cat([OUT, X, 20 * OUT[:, :1]], 1), []
    for thresholding in False, True:
        scheduler = DualScheduler(clip_sample=False, thresholding=thresholding, eta=eta)
        scheduler.set_timesteps(5)
        results.append(scheduler.step(out, 200, 0.1 * X, variance_noise=X).to_tuple())
    torch.testing.assert_close(*results)


def test_what_it_cannot_do_is_refused_by_name():
    scheduler = pair(DDIMScheduler)[0]
    scheduler.final_alpha_cumprod = torch.tensor(0.9)
    with pytest.raises(ValueError, match="final_alpha_cumprod"):
        scheduler.step(OUT, 0, X)
    with pytest.raises(ValueError, match="variance_type 'learned_range'"):
        pair(DDPMScheduler, variance_type="learned_range")[0].step(OUT, 400, X)
    with pytest.raises(ValueError, match="num_train_timesteps is 1000"):
        DualScheduler(trained_betas=[0.1, 0.2]).set_timesteps(2)
    unclipped = {"rescale_betas_zero_snr": True, "clip_sample": False}
    with pytest.raises(ValueError, match="no signal"):
        pair(DDIMScheduler, **unclipped)[0].step(OUT, 999, X)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients(kind):
    gradients = []
    for scheduler in pair(kind, clip_sample=False, variance_type="fixed_large"):
        out, x = OUT.clone().requires_grad_(), X.clone().requires_grad_()
        torch.manual_seed(0)
        loss = scheduler.step(out, 400, x).prev_sample.square().sum()
        gradients.append(torch.cat(torch.autograd.grad(loss, (out, x))))
    assert error(*gradients) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_compiles_whole(kind):
    ours, theirs = pair(kind)
    step = torch.compile(
        lambda t: ours.step(OUT, t, X, return_dict=False)[0], backend="eager", fullgraph=True
    )
    for t in ours.timesteps[:2]:
        torch.manual_seed(0)
        found = step(t)
        torch.manual_seed(0)
        assert error(found, theirs.step(OUT, t, X).prev_sample) < 1e-4


def test_threads_share_one_scheduler():
    ours, theirs = pair(DDIMScheduler)

    def worst(size):
        out, x = OUT[:, :, :size], X[:, :, :size]
        wanted = theirs.step(out, 400, x).prev_sample
        return max(error(ours.step(out, 400, x).prev_sample, wanted) for _ in range(50))

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(worst, [1, 2, 4])) < 1e-4
