"""Runs on the likelihood bound."""

from pathlib import Path

import pytest
import torch

import dualkern as dk
from dualkern.cli import main
from tests.processes import contents
from tests.training.runs import VARIATIONAL, command, finish, logged, state, steps_of
from tests.training.test_start import T, X, pretrained


@pytest.mark.parametrize(
    "options",
    [
        VARIATIONAL,
        {"objective": "vlb", "prediction": "mean", "schedule": "cosine"},
        {"learn_variance": True, "prediction": "epsilon", "precision": "bfloat16"},
    ],
    ids=str,
)
def test_a_run_continues_exactly(options):
    assert main(command("run", 2, **options)) == 0
    assert finish("run", 4, **options) == finish("unbroken", 4, **options)[2:]
    assert contents("run") == contents("unbroken")
    line = logged("run")[0]
    assert line["bound"] == pytest.approx(
        line["prior"] + line["denoising"] + line["reconstruction"]
    )
    assert not line["skipped"]
    with pytest.raises(ValueError, match="objective '"):
        finish("run", 5)


def test_the_saved_model_has_the_averaged_schedule_and_its_variance():
    *_, last = steps_of("run", 3, sample_every=3, **VARIATIONAL)
    model, start = dk.load("run"), dk.Schedule.linear()
    assert torch.equal(model.schedule.alphas_cumprod, last.model.schedule.alphas_cumprod)
    assert (model.schedule.alphas_cumprod - start.alphas_cumprod).abs().max() > 1e-4
    assert model.learned_variance and dk.Sampler(model, 3, "ddpm").sample(1).isfinite().all()


def test_turns_draw_the_timesteps_of_the_whole_batch():
    whole, in_turns = (finish(str(n), 3, accumulate=n, **VARIATIONAL) for n in (1, 3))
    assert in_turns == pytest.approx(whole, rel=1e-3)
    torch.testing.assert_close(*(state(n, "weights.importance") for n in "13"), rtol=1e-3, atol=0)


def test_a_variance_begins_as_the_posteriors_and_is_then_inherited():
    parent, still = pretrained("parent"), {"preset": None, "learning_rate": 1e-12}
    finish("varied", 1, init="parent", prediction="epsilon", **VARIATIONAL | still)
    finish("dual", 1, init="varied", learn_variance=True, **still)
    model = dk.load("dual")
    out = model(X, T)
    torch.testing.assert_close(out[:, 3:6], parent(X, T))
    torch.testing.assert_close(out[:, 7:], -torch.ones_like(X))
    torch.testing.assert_close(*(x.schedule.levels[1:] for x in (model, parent)), rtol=1e-4, atol=0)
    with pytest.raises(ValueError, match="needs learn_variance"):
        finish("fixed", 1, init="varied", **still)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "elbo"}, "objective must be one of"),
        ({"schedule": "sigmoid"}, "schedule must be one of"),
        ({"objective": "simple", "learn_variance": True}, "must be hybrid or vlb"),
        ({"objective": "hybrid", "schedule": "learned"}, "must be vlb"),
        ({"objective": "vlb", "weighting": "min-snr"}, "leave weighting out"),
        ({"bound_weight": 0.5}, "part of the hybrid"),
        ({"preset": None, "init": "fashion-mnist", "schedule": "cosine"}, "its own schedule"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        finish("run", 1, **changes)
    assert not Path("run").exists()
