"""dk.load and DualScheduler honour a scheduler's config, or refuse it by name."""

import inspect
import json

import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    EDMEulerScheduler,
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    HeunDiscreteScheduler,
    IPNDMScheduler,
    SchedulerMixin,
    UniPCMultistepScheduler,
    schedulers,
)
from diffusers.configuration_utils import FrozenDict

import dualkern as dk
from dualkern.diffusers import DualScheduler
from tests.fused.networks import unet

pytestmark = pytest.mark.filterwarnings("ignore:__array_:DeprecationWarning")  # diffusers' NumPy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unet().save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def written(folder, config):
    (folder / "scheduler_config.json").write_text(json.dumps(config))
    return folder


def saved(scheduler):
    return json.loads(scheduler.to_json_string())


def every_scheduler():
    for name in dir(schedulers):
        kind = getattr(schedulers, name) if name.endswith("Scheduler") else object
        if issubclass(kind, SchedulerMixin):
            options = inspect.signature(kind).parameters.values()
            if all(option.default is not option.empty for option in options):
                yield pytest.param(kind, {x.name: x.default for x in options}, id=name)


@pytest.mark.parametrize(("kind", "defaults"), list(every_scheduler()))
def test_each_of_diffusers_schedulers_is_read_rightly_or_refused(kind, defaults, folder):
    live, named = (
        FrozenDict(defaults, _use_default_values=list(defaults)),
        {"_class_name": kind.__name__},
    )
    readers = [
        lambda: DualScheduler.from_config(live).schedule,
        lambda: DualScheduler.from_pretrained(written(folder, named | defaults)).schedule,
        lambda: DualScheduler.from_pretrained(written(folder, named)).schedule,
        lambda: dk.load(written(folder, defaults)).schedule,
        lambda: dk.load(written(folder, named)).schedule,
    ]
    wanted = kind().alphas_cumprod if "beta_schedule" in live else None
    for read in readers:
        if wanted is not None and "snr_shift_scale" not in live:
            levels = read().alphas_cumprod.float()
            torch.testing.assert_close(levels, wanted, rtol=1e-4, atol=1e-8)
        else:
            with pytest.raises(ValueError, match="supported"):
                read()


BETAS = saved(DDPMScheduler())


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (saved(UniPCMultistepScheduler(use_flow_sigmas=True)), "use_flow_sigmas=True"),
        (saved(EulerDiscreteScheduler(timestep_type="continuous")), "timestep_type='continuous'"),
        # These keep the βs of the config that they were made from, and do not use them.
        (saved(EDMEulerScheduler.from_config(BETAS)), "sigma_data"),
        (saved(FlowMatchEulerDiscreteScheduler.from_config(BETAS)), "shift"),
        (saved(IPNDMScheduler.from_config(BETAS)), "IPNDMScheduler has no beta_schedule"),
        (BETAS | {"prediction_type": "flow_prediction"}, "prediction_type must"),
        (BETAS | {"predict_epsilon": False}, "predict_epsilon"),
        (BETAS | {"beta_schedule": "quartic"}, "beta_schedule.*quartic"),
        (BETAS | {"variance_type": "huge"}, "variance_type must"),
        (BETAS | {"clip_sample": "false"}, "clip_sample must be true or false; got the string"),
        (BETAS | {"thresholding": "false"}, "thresholding must be true or false"),
        (BETAS | {"rescale_betas_zero_snr": "no"}, "rescale_betas_zero_snr must"),
        (BETAS | {"clip_sample_range": "1"}, "clip_sample_range must be a number"),
        (BETAS | {"clip_sample_range": None}, "clip_sample_range must be a number"),
        (BETAS | {"beta_end": "0.02"}, "beta_end must be a number; got the string"),
        (BETAS | {"beta_end": None}, "beta_end must be a number"),
        (BETAS | {"trained_betas": ["0.1", "0.2"]}, "trained_betas must be a list of numbers"),
        (BETAS | {"num_train_timesteps": 8.0}, "num_train_timesteps must .* no decimal point"),
        (BETAS | {"num_train_timesteps": "1"}, "num_train_timesteps must .* the string '1'"),
        (BETAS | {"num_train_timesteps": 10**12}, "num_train_timesteps must"),
    ],
)
def test_a_setting_that_would_be_misread_is_named(config, named, folder):
    with pytest.raises(ValueError, match=rf"scheduler_config\.json .*{named}"):
        dk.load(written(folder, config))
    with pytest.raises(ValueError, match=named):
        DualScheduler.from_config(config)


def test_another_solvers_settings_stay_behind_but_cannot_be_asked_for(folder):
    config = saved(DPMSolverMultistepScheduler(use_karras_sigmas=True, solver_order=3))
    assert dk.load(written(folder, config)).clip is None
    DualScheduler.from_config(config, eta=1.0).set_timesteps(3)
    with pytest.raises(ValueError, match="use_karras_sigmas"):
        DualScheduler.from_config(BETAS, use_karras_sigmas=True)


def test_a_refused_setting_can_be_overruled(folder):
    config = saved(UniPCMultistepScheduler(use_flow_sigmas=True))
    assert not DualScheduler.from_config(config, use_flow_sigmas=False).config.use_flow_sigmas
    with pytest.raises(ValueError, match="use_flow_sigmas"):
        dk.load(written(folder, config), dk.Schedule.cosine())
    assert dk.load(folder, dk.Schedule.cosine(), "sample").prediction == "sample"


def test_settings_that_began_as_defaults_are_handed_on():
    scheduler = DDIMScheduler()
    scheduler.register_to_config(prediction_type="sample")
    scheduler.config["timestep_spacing"] = "trailing"
    config = DualScheduler.from_config(scheduler.config).config
    assert (config.timestep_spacing, config.prediction_type) == ("trailing", "sample")
    config = DualScheduler.from_config(HeunDiscreteScheduler().config).config
    assert (config.clip_sample, config.timestep_spacing) == (False, "leading")


def test_the_index_names_the_class_of_a_config_that_does_not(tmp_path):
    unet().save_pretrained(tmp_path)
    (tmp_path / "model_index.json").write_text('{"scheduler": ["diffusers", "DDPMScheduler"]}')
    assert dk.load(written(tmp_path, {"beta_schedule": "linear"})).clip == 1
